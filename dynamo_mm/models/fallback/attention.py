"""Takes the place of a transformers model's attention, and of its masks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import CacheView, Kernels, Reach
from dynamo_mm.models.caches import KvGroup

_NAME = "dynamo_mm"
# Tensors that models pass on to every attention, and that eager attention does not read.
_UNUSED = (
    "position_ids",
    "cache_position",
    "token_type_ids",
    "mm_token_type_ids",
    "logits_to_keep",
)


@dataclass(frozen=True)
class AttentionCall:
    """What one layer asks for."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float
    reach: Reach

    @property
    def remembers(self) -> KvGroup:
        return KvGroup(self.kv_heads, self.head_dim, self.reach.window, self.reach.chunk)


# From a call and its [tokens, queries + keys + values] to [tokens, queries].
Handler = Callable[[AttentionCall, torch.Tensor], torch.Tensor]
_handler: ContextVar[Handler] = ContextVar("attention handler")


def plug_in(model: Any) -> None:
    """Only into the text model: a tower keeps its own attention."""
    model.config.get_text_config()._attn_implementation = _NAME


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class PagedLayers:
    """The layers' attention, each with its group and its layer there, in the order of calling."""

    def __init__(self, kernels: Kernels, places: Sequence[tuple[int, int]]) -> None:
        self._places = places

        @cache
        def build(call: AttentionCall) -> Any:
            heads = call.heads, call.kv_heads, call.head_dim
            return kernels.attention(*heads, call.scale, reach=call.reach, soft_cap=call.soft_cap)

        self._build = build

    def handler(self, caches: Sequence[CacheView]) -> Handler:
        places = iter(self._places)

        def attend(call: AttentionCall, qkv: torch.Tensor) -> torch.Tensor:
            group, layer = next(places)
            pool, batch = caches[group]
            return self._build(call)(qkv.to(pool.dtype), None, pool, layer, batch)

        return attend


def _describe_mask(config: Any, local_size: int | None = None, **rest: Any) -> Reach:
    """A model hands this to the layers that would have got the mask."""
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return Reach(chunk=local_size)
    return Reach(local_size or 0)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **rest: Any,
) -> tuple[torch.Tensor, None]:
    """The three tensors are [1, heads, tokens, channels]."""
    if not isinstance(attention_mask, Reach) or not getattr(module, "is_causal", True):
        raise StartupError("its attention has a mask of its own, or is not causal")
    for name, extra in rest.items():
        if isinstance(extra, torch.Tensor) and name not in _UNUSED:
            raise StartupError(f"its attention takes {name}, which ours lacks")
    width = max(query.shape[3], value.shape[3])
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    call = AttentionCall(query.shape[1], key.shape[1], width, scale, softcap or 0.0, attention_mask)
    # Zeros change no score, so keys and values of unlike widths can share a pool.
    parts = (
        x if x.shape[3] == width else F.pad(x, (0, width - x.shape[3])) for x in (query, key, value)
    )
    qkv = torch.cat([part[0].transpose(0, 1) for part in parts], dim=1).flatten(1)
    out = _handler.get()(call, qkv).unflatten(1, (call.heads, width))
    return out[None, :, :, : value.shape[3]].to(query.dtype).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _describe_mask)
