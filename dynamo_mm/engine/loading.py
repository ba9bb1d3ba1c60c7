"""Loads the parts of a model that a worker needs, and gives them their memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.cache import memory
from dynamo_mm.engine.decode_graphs import DecodeGraphs, cuda_capture
from dynamo_mm.engine.drafts.loading import DraftModel, load_draft_model, open_draft_model
from dynamo_mm.errors import ShortageError, StartupError
from dynamo_mm.kernels import Kernels, default_dtype, select_kernels
from dynamo_mm.models.caches import CacheGroup, KvGroup
from dynamo_mm.models.interface import Decoder, ModelShape, Tower
from dynamo_mm.models.loading.cache import mapped_files
from dynamo_mm.models.loading.lora.bank import AdapterBank
from dynamo_mm.models.lone_sequence import LoneSequence
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.codec import PROTOCOL_VERSION
from dynamo_mm.protocol.status import EngineInfo

_HOST = torch.device("cpu")
_GRAPH_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Needs:
    decoder: bool = True
    tower: bool = True
    samples: bool = True  # as a prefill worker and a later rank do not
    host_bytes: int = 1 << 62  # this worker's share of the host's free memory
    gpu_share: float = 1.0  # of a GPU that it shares with other workers
    agree: Callable[[int], int] = int  # on the count of KV blocks, with its other ranks


@dataclass(frozen=True)
class Loaded:
    model: Model
    config: EngineConfig
    kernels: Kernels
    decoder: Decoder | None
    tower: Tower | None
    pools: tuple[torch.Tensor, ...]  # by cache group; none without a decoder
    embeddings: torch.Tensor
    max_seq_len: int
    graphs: DecodeGraphs | None
    overlap: bool  # plan the next step while this one runs
    draft_model: DraftModel | None = None
    decoder_bank: AdapterBank | None = None
    tower_bank: AdapterBank | None = None

    @property
    def on_gpu(self) -> bool:
        return self.kernels.device.type == "cuda"

    def describe(self, transport: str) -> EngineInfo:
        config = self.config
        fingerprint = {
            "protocol version": PROTOCOL_VERSION,
            "model": self.model.identity,
            "dtype": str(self.kernels.dtype).removeprefix("torch."),
            "quantization": config.quantization,
            "cache_transceiver_config.backend": transport,
        }
        description = "; ".join(filter(None, (self.model.note, self.kernels.description)))
        if self.draft_model:
            description += f"; drafts by {config.draft_model}"
        if self.decoder:
            fingerprint["tokens_per_block"] = config.tokens_per_block
            fingerprint["kv_cache_config.dtype"] = config.kv_cache_dtype
            fingerprint["KV layout"] = self.kernels.kv_layout
            rooms = map(self._describe_room, self.model.shape.caches, self.pools)
            description = "; ".join(filter(None, (description, ", ".join(rooms))))
        gpu_settings = {
            "kv_cache_config.free_gpu_memory_fraction": config.free_gpu_memory_fraction,
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "the cache in host memory": config.host_cache_size or None,
            "disable_overlap_scheduler": config.disable_overlap_scheduler,
            "cuda_graph_config": config.cuda_graph_batch_sizes,
        }
        unused = [key for key, value in gpu_settings.items() if value is not None]
        return EngineInfo(
            fingerprint=tuple((name, str(value)) for name, value in fingerprint.items()),
            max_seq_len=self.max_seq_len,
            block_size=config.tokens_per_block,
            shares_blocks=config.enable_block_reuse,
            has_tower=self.tower is not None,
            modalities=self.model.modalities if self.tower else (),
            on_gpu=self.on_gpu,
            cache_bytes=sum(pool.nbytes for pool in (*self.pools, self.embeddings) if pool.is_cpu),
            mapped_files=tuple(mapped_files.items()),
            transport=transport,
            description=description,
            notes=() if self.on_gpu else tuple(f"{key} applies only on a GPU" for key in unused),
        )

    def _describe_room(self, cache: CacheGroup, pool: torch.Tensor) -> str:
        if not isinstance(cache, KvGroup):
            return f"{len(pool) - 1:,} recurrent states"
        kind = "8-bit KV" if pool.dtype == torch.int8 else "KV"
        room = f"{kind} for {len(pool) * self.config.tokens_per_block:,} tokens"
        return f"{room} in windows of {cache.longest_reach:,}" if cache.longest_reach else room


@torch.inference_mode()
def load(model: Model, config: EngineConfig, needs: Needs, device: torch.device) -> Loaded:
    shape = model.shape
    if not shape.caches:  # an encoder sees a whole text at once
        config = replace(config, enable_chunked_prefill=False, enable_block_reuse=False)
    dtype = default_dtype(device) if config.dtype == "auto" else getattr(torch, config.dtype)
    context = config.max_seq_len or shape.max_positions
    if context > shape.max_positions:
        raise StartupError(f"max_seq_len is {context}, but the model takes {shape.max_positions}")
    kernels = select_kernels(device, dtype)
    kv_dtype = torch.int8 if config.kv_cache_dtype == "int8" else dtype
    if kv_dtype != dtype and needs.decoder and not kernels.narrow_kv:
        raise StartupError("--kv-cache-dtype: the GPU kernels have no 8-bit KV, so use auto")
    with_tower = needs.tower and bool(model.modalities)
    weights = needs.decoder * model.weight_bytes("decoder", dtype, config.quantization)
    weights += with_tower * model.weight_bytes("tower", dtype, config.quantization)
    draft = None
    if config.draft_model and needs.decoder and needs.samples:
        draft = open_draft_model(model, config.draft_model)
        weights += draft.weight_bytes("decoder", dtype, config.quantization)
        if "speech" in draft.modalities:
            weights += draft.weight_bytes("tower", dtype, config.quantization)

    on_gpu = device.type == "cuda"
    share = needs.gpu_share * (config.gpu_memory_utilization or 1)
    room = _gpu_room(device, share) if on_gpu else needs.host_bytes
    if weights + memory.WORKING_BYTES > room:
        raise ShortageError(
            f"too little memory: a worker needs {memory.gib(weights + memory.WORKING_BYTES)} for "
            f"the model, and has {memory.gib(room)}"
        )
    room -= weights + memory.WORKING_BYTES
    page = (memory.PAGE_ROWS, shape.embedding_width)
    arena_bytes = bool(model.modalities) * int(config.embedding_cache_gb * memory.GIB)
    arena_bytes = min(arena_bytes, (needs.host_bytes if on_gpu else room) // 3)
    pages = arena_bytes // (math.prod(page) * dtype.itemsize)
    draft_bytes = min(room // 8, room if on_gpu else memory.GIB // 2) if draft else 0
    room -= draft_bytes + (0 if on_gpu else arena_bytes)

    caches = shape.caches if needs.decoder else ()
    plan = memory.PoolPlan(caches, config, context, kv_dtype, "speech" in model.modalities)
    blocks = needs.agree(plan.count_blocks(room, device) if plan.caches else 0)
    max_seq_len = min(context, blocks * config.tokens_per_block) if shape.caches else context

    decoder_bank, tower_bank = (
        AdapterBank(kernels) if config.enable_lora and is_loaded else None
        for is_loaded in (needs.decoder, with_tower)
    )
    how = kernels, config.quantization
    decoder = model.load_decoder(*how, decoder_bank) if needs.decoder else None
    tower = model.load_tower(*how, tower_bank) if with_tower else None
    # Other threads write to these, outside inference mode.
    with torch.inference_mode(False):
        pools = tuple(memory.allocate(p.shape, p.dtype, device) for p in plan.pools(blocks))
        embeddings = memory.allocate((pages, *page), dtype, _HOST)
    graphs = None
    if decoder and pools:
        _warm_up(decoder, pools, shape, config.tokens_per_block)
        sizes = () if config.enforce_eager else config.cuda_graph_batch_sizes
        if sizes is None:
            sizes = tuple(min(size, config.max_batch_size) for size in _GRAPH_BATCH_SIZES)
        if kernels.capturable and decoder.capturable and sizes and not model.pooling:
            graphs = DecodeGraphs(decoder, pools, shape, sizes, max_seq_len, cuda_capture())
    overlap = on_gpu and not config.disable_overlap_scheduler
    loaded = Loaded(
        model, config, kernels, decoder, tower, pools, embeddings, max_seq_len, graphs, overlap
    )
    if draft:
        drafting = load_draft_model(draft, shape.vocab_size, config, kernels, draft_bytes)
        loaded = replace(loaded, draft_model=drafting)
    return replace(loaded, decoder_bank=decoder_bank, tower_bank=tower_bank)


def _gpu_room(device: torch.device, share: float) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * share))


def _warm_up(
    decoder: Decoder, pools: Sequence[torch.Tensor], shape: ModelShape, block_size: int
) -> None:
    """Run a prefill and a decode, so that the first request does not pay for set-up."""
    for count in (block_size, 1):
        zeros = torch.zeros(count, dtype=torch.int64, device=pools[0].device)
        positions = zeros.repeat(shape.position_axes, 1)
        LoneSequence(decoder, pools).extend(zeros, positions, None, zeros[:1] + count - 1)
