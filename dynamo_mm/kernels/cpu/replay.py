"""Replays a run of operations on the C++ kernels, with its checks and buffers made once for a step.

Streaming the weights empties the caches, so Python between the kernels would run cold, and no
thread could fetch the next one's weights while it waits. So the whole run is one call.
"""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from dynamo_mm.kernels.batch import CacheView
from dynamo_mm.kernels.cpu.arguments import checked, norm_arguments
from dynamo_mm.kernels.cpu.attention import NativeAttention
from dynamo_mm.kernels.cpu.delta import NativeDeltaRule
from dynamo_mm.kernels.cpu.experts import NativeExperts
from dynamo_mm.kernels.cpu.linear import NativeLinear
from dynamo_mm.kernels.delta import Recur
from dynamo_mm.kernels.operations import Attend, MixExperts, Normalize, Operation, Product, Values
from dynamo_mm.kernels.reference import SideBySide

_CACHE_ARGUMENTS, _STATE_ARGUMENTS = 9, 5
_TOKENS, _THREADS = "tokens", "threads"
_KINDS = ("linear", "norm", "attention", "experts", "delta")  # as in module.cpp


class _Buffer(NamedTuple):
    name: str
    width: int
    dtype: torch.dtype
    is_given: bool


def fuse(native: ModuleType, operations: Sequence[Operation]) -> Iterator[Operation]:
    for is_native, grouped in groupby(operations, _is_native):
        run = list(grouped)
        yield from [Replay(native, run)] if is_native else run


def _is_native(operation: Operation) -> bool:
    """A rank's layers are not, since they exchange their results with the other ranks'."""
    match operation:
        case Product():
            is_apart = operation.source != operation.target
            return all(isinstance(part, NativeLinear) for part in _parts(operation)) and is_apart
        case Attend():
            is_apart = operation.source != operation.target
            return isinstance(operation.attention, NativeAttention) and is_apart
        case MixExperts():
            return isinstance(operation.experts, NativeExperts)
        case Recur():
            return isinstance(operation.rule, NativeDeltaRule)
    return isinstance(operation, Normalize)


def _parts(product: Product) -> Sequence[Any]:
    linear = product.linear
    return linear.parts if isinstance(linear, SideBySide) and not linear.activation else [linear]


class Replay(Operation):
    """A call is recorded as places in a table of values. A step fills in those that have names."""

    def __init__(self, native: ModuleType, operations: Sequence[Operation]) -> None:
        self.uses_cache = any(operation.uses_cache for operation in operations)
        self._operations = operations  # they own the memory that their arguments point to
        self._places: dict[Hashable, int] = {}
        self._native = native
        self._latest: dict[str, _Buffer] = {}
        # By rotary table and by cache group, the attention that asks most of it.
        self._rotaries: dict[str, NativeAttention] = {}
        self._groups: dict[int, tuple[NativeAttention, int]] = {}
        self._states: dict[int, tuple[NativeDeltaRule, int]] = {}
        calls = [call for operation in operations for call in self._record(operation)]
        keys = [key for kind, fixed, rest in calls for key in (_KINDS.index(kind), *fixed, *rest)]
        self._program = np.array([self._place(key) for key in keys], np.int32)
        self._bounds = self._program.ctypes.data, self._program.ctypes.data + self._program.nbytes
        # A number stands for itself.
        numbers = [key if isinstance(key, int | float) else 0 for key in self._places]
        self._template = array("d", numbers)
        self._buffers = [(key, at) for key, at in self._places.items() if isinstance(key, _Buffer)]

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        tokens = next(len(values[buffer.name]) for buffer, _ in self._buffers if buffer.is_given)
        filled, places, held = self._template[:], self._places, {}
        filled[places[_THREADS]] = torch.get_num_threads()
        if _TOKENS in places:
            filled[places[_TOKENS]] = tokens
        for buffer, at in self._buffers:
            name, width, dtype, is_given = buffer
            if is_given:
                held[buffer] = checked(values[name], (tokens, width), dtype)
            else:
                held[buffer] = torch.empty(tokens, width, dtype=dtype)
            filled[at] = held[buffer].data_ptr()
        for name, attention in self._rotaries.items():
            rotary = values[name] = attention.checked_rotary(values[name], tokens)
            filled[places[name, 0]], filled[places[name, 1]] = rotary.data_ptr(), rotary.shape[1]
        for group, (mixer, layer) in (self._groups | self._states).items():
            pool, batch = caches[group]
            if batch.num_tokens != tokens:
                raise ValueError(f"a batch of {batch.num_tokens} tokens was given {tokens} rows")
            at, arguments = places[group, 0], mixer.cache_arguments(pool, layer, batch)
            filled[at : at + len(arguments)] = array("d", arguments)
        self._native.replay(filled.buffer_info()[0], *self._bounds)
        for name, buffer in self._latest.items():
            values[name] = held[buffer]

    def _record(self, step: Any) -> list[tuple[str, tuple[float, ...], list[Hashable]]]:
        if isinstance(step, Attend):
            return [("attention", *self._record_attention(step))]
        if isinstance(step, Recur):
            return [("delta", *self._record_recurrence(step))]
        if isinstance(step, Normalize):
            width = len(step.norm.weight)
            x, out = self._read(step.source, width), self._write(step.target, width, step.adds)
            keys = [x, _TOKENS, width, out, step.adds, _THREADS]
            return [("norm", norm_arguments(step.norm, width), keys)]
        if isinstance(step, MixExperts):
            experts: Any = step.experts
            x = self._read(step.source, experts.hidden)
            logits = self._read(step.logits, experts.choices, torch.float32)
            out = self._write(step.target, experts.hidden, step.adds)
            keys = [x, logits, _TOKENS, out, step.adds, _THREADS]
            return [("experts", experts.arguments, keys)]
        parts = _parts(step)
        inputs, edges = parts[0].shape[0], [0, *accumulate(part.shape[1] for part in parts)]
        x, dtype = (
            self._read(step.source, inputs),
            torch.float32 if step.gives_logits else torch.bfloat16,
        )
        out = self._write(step.target, edges[-1], step.adds, dtype)
        keys = [x, _TOKENS, out, step.adds, step.gives_logits, _THREADS]
        return [
            ("linear", part.arguments, [*keys, start, edges[-1] - end])
            for part, (start, end) in zip(parts, pairwise(edges), strict=True)
        ]

    def _record_attention(self, step: Attend) -> tuple[tuple[float, ...], list[Hashable]]:
        attention = step.attention
        assert isinstance(attention, NativeAttention)
        known, layer = self._groups.get(step.group, (attention, 0))
        if (known.kv_heads, known.head_dim) != (attention.kv_heads, attention.head_dim):
            raise ValueError("the layers of a cache group must have like heads")
        self._groups[step.group] = attention, max(layer, step.layer)
        angles: list[Hashable] = [0, 0]
        if step.rotary is not None:
            angles = [(step.rotary, 0), (step.rotary, 1)]
            if attention.head_dim <= self._rotaries.get(step.rotary, attention).head_dim:
                self._rotaries[step.rotary] = attention
        qkv = self._read(step.source, sum(attention.widths))
        out = self._write(step.target, attention.heads * attention.head_dim, False)
        cache = [(step.group, number) for number in range(_CACHE_ARGUMENTS)]
        return attention.arguments, [qkv, *angles, out, *cache, step.layer, _THREADS]

    def _record_recurrence(self, step: Recur) -> tuple[tuple[float, ...], list[Hashable]]:
        rule, shape = step.rule, step.rule.shape
        assert isinstance(rule, NativeDeltaRule)
        known, layer = self._states.get(step.group, (rule, 0))
        if known.shape != shape:
            raise ValueError("the layers of a cache group must have like states")
        self._states[step.group] = rule, max(layer, step.layer)
        x = self._read(step.source, sum(shape.widths))
        rates = self._read(step.rates, 2 * shape.value_heads, torch.float32)
        out = self._write(step.target, shape.widths[-1], False)
        cache = [(step.group, number) for number in range(_STATE_ARGUMENTS)]
        return rule.arguments, [x, rates, out, *cache, step.layer, _THREADS]

    def _place(self, key: Hashable) -> int:
        return self._places.setdefault(key, len(self._places))

    def _read(self, name: str, width: int, dtype: torch.dtype = torch.bfloat16) -> _Buffer:
        buffer = self._latest.setdefault(name, _Buffer(name, width, dtype, is_given=True))
        if (buffer.width, buffer.dtype) != (width, dtype):
            raise ValueError(f"{name} is {buffer.width} of {buffer.dtype}, not {width} of {dtype}")
        return buffer

    def _write(
        self, name: str, width: int, adds: bool, dtype: torch.dtype = torch.bfloat16
    ) -> _Buffer:
        if adds:
            return self._read(name, width)
        self._latest[name] = _Buffer(name, width, dtype, is_given=False)
        return self._latest[name]
