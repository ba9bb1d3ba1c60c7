"""Settings of one worker's engine. Their keys in an engine file are TensorRT-LLM's."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dynamo_mm.config.setting import setting
from dynamo_mm.config.values import (
    boolean,
    fraction,
    not_negative,
    one_of,
    path,
    positive,
    whole,
    word,
)

DTYPES = ("auto", "float32", "bfloat16", "float16")
MOST_DRAFTS = 31
OWN_LAYER = "mtp"
GRAPH_LIMIT = "cuda_graph_config.max_batch_size"
# They all bound the KV pool, and the smallest applies.
KV_LIMITS = ("kv_max_tokens", "kv_max_bytes", "free_gpu_memory_fraction", "gpu_memory_utilization")


def _transfer_backend(text: str) -> str:
    name = one_of("DEFAULT", "NIXL", "UCX", "RAY")(text)
    return "NIXL" if name == "UCX" else name  # NIXL moves its bytes with UCX


def _quantization(text: str) -> str | None:
    name = one_of("int8", "int4", "none")(text)
    return None if name == "none" else name


def _dtype(text: str) -> str:
    return one_of(*DTYPES)({"half": "float16", "float": "float32"}.get(text, text))


def _kv_dtype(text: str) -> str:
    # Users of vLLM and TensorRT-LLM ask for 8 bits by the name fp8.
    name = one_of("auto", "int8", "fp8", "fp8_e4m3", "fp8_e5m2")(text)
    return name if name == "auto" else "int8"


def _context(text: str) -> int | None:
    return None if text in ("auto", "-1") else whole(2)(text)


def _zero_is_unset(text: str) -> int | None:
    return whole(0)(text) or None


def _whole_path(text: str) -> Path | None:
    return given.absolute() if (given := path(text)) else None


def _sizes_up_to(text: str) -> tuple[int, ...] | None:
    largest = whole(0, 65536)(text)
    sizes = [size for size in (1, 2, 4, *range(8, 128, 8)) if size < largest]
    sizes += [2**power for power in range(7, 16) if 2**power < largest]
    return (*sizes, largest) if largest else None


_file_only = partial(setting, flags=())
_kv_cache = partial(_file_only, keys=["kv_cache_config.*"])
_transfer = partial(_file_only, keys=["cache_transceiver_config.*"])


@dataclass(frozen=True)
class EngineConfig:
    dtype: str = setting(
        "auto", _dtype, "auto is bfloat16 where that is faster", form="|".join(DTYPES)
    )
    quantization: str | None = setting(
        None, _quantization, "rounded weights: faster, with other answers", form="int8|int4|none"
    )
    tensor_parallel_size: int = setting(1, whole(1), "devices that one worker's decoder spans")
    max_num_tokens: int = setting(
        2048, whole(1), "tokens in one step", flags=["--*", "--max-num-batched-tokens"]
    )
    max_batch_size: int = setting(
        256, whole(1), "sequences that a worker runs at once", flags=["--*", "--max-num-seqs"]
    )
    max_seq_len: int | None = setting(
        None, _context, "the context (default: the model's)", flags=["--*", "--max-model-len"]
    )
    enable_chunked_prefill: bool = setting(True, boolean, "divide long prompts over steps")
    token_gap_target_ms: float = setting(
        60.0, not_negative, "how long prompts may stall streams; 0 is no limit"
    )
    embedding_cache_gb: float = setting(1.0, positive, "media embeddings that a worker keeps")

    drafts: bool = setting(True, boolean, "guess tokens from hints, repeats and grammars")
    draft_model: str | None = setting(
        None,
        word,
        "a smaller model that guesses tokens, or the checkpoint's own layer",
        form=f"MODEL|{OWN_LAYER}",
        flags=["--*", "--spec-model"],
        keys=["speculative_config.speculative_model", "speculative_config.speculative_model_dir"],
    )
    max_draft_tokens: int = setting(
        15,
        whole(1, MOST_DRAFTS),
        "guesses for one answer in one step",
        flags=["--*", "--spec-tokens"],
        keys=["speculative_config.max_draft_len", "speculative_config.num_nextn_predict_layers"],
    )
    enable_lora: bool = setting(False, boolean, "take LoRA adapters; the flags for them imply it")
    max_loras: int = setting(
        16, whole(1), "adapters that a worker holds at once", keys=["lora_config.*"]
    )

    tokens_per_block: int = _kv_cache(
        32, whole(1), "tokens per block", flags=["--kv-block-size", "--block-size"]
    )
    enable_block_reuse: bool = _kv_cache(
        True, boolean, "prefix caching", flags=["--enable-prefix-caching"]
    )
    kv_cache_dtype: str = setting(
        "auto",
        _kv_dtype,
        "8 bits nearly halve the KV, with other answers",
        form="auto|int8|fp8",
        keys=["kv_cache_config.dtype"],
    )
    kv_max_tokens: int | None = _file_only(
        None, whole(1), "the KV pool's size", keys=["kv_cache_config.max_tokens"]
    )
    kv_max_bytes: int | None = setting(
        None,
        _zero_is_unset,
        "the KV pool's size",
        keys=["kv_cache_config.max_gpu_total_bytes"],
        flags=["--kv-cache-memory-bytes"],
    )

    disk_cache_gb: float | None = setting(
        None, not_negative, "KV and embeddings on disk; 0 is off (default: a tenth of the room)"
    )
    disk_cache_dir: Path | None = setting(
        None, _whole_path, "where they are kept; hosts may share it", form="DIR"
    )
    disk_cache_hours: float = setting(72.0, positive, "how long they are kept unused")

    transfer_backend: str = _file_only(
        "DEFAULT", _transfer_backend, "NIXL or RAY", keys=["cache_transceiver_config.backend"]
    )
    kv_transfer_timeout_ms: int = _transfer(30_000, whole(1), "the deadline of a transfer")

    # These apply on CUDA. None stands for "not set", so that a CPU worker can report the others.
    free_gpu_memory_fraction: float | None = setting(
        None, fraction, "the share that holds KV", keys=["kv_cache_config.*"]
    )
    gpu_memory_utilization: float | None = setting(
        None, fraction, "the share of a GPU for weights and KV together", form="SHARE"
    )
    host_cache_gb: float | None = setting(
        None,
        not_negative,
        "KV that a GPU worker also keeps in host memory",
        flags=["--*", "--kv-offloading-size"],
    )
    host_cache_bytes: int | None = _kv_cache(
        None, _zero_is_unset, "the same in bytes", keys=["kv_cache_config.host_cache_size"]
    )
    enforce_eager: bool = setting(False, boolean, "capture no CUDA graphs")
    disable_overlap_scheduler: bool | None = _file_only(None, boolean, "never plan during a step")
    cuda_graph_batch_sizes: tuple[int, ...] | None = _file_only(
        None, _sizes_up_to, "empty turns graphs off", keys=[GRAPH_LIMIT]
    )

    @property
    def host_cache_size(self) -> int:
        given = self.host_cache_gb
        return (self.host_cache_bytes or 0) if given is None else int(given * 2**30)
