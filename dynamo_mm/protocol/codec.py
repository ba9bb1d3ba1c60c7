"""msgpack encoding of messages. Only registered classes and plain arrays can be decoded."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import msgpack
import numpy as np

PROTOCOL_VERSION = 10

_T = TypeVar("_T")
_ARRAY = "ndarray"
_classes: dict[str, type] = {}


@dataclass_transform(frozen_default=True)
def message(cls: type[_T]) -> type[_T]:
    """Make `cls` a frozen dataclass that can be sent. Sequences arrive as tuples."""
    cls = dataclasses.dataclass(frozen=True, slots=True)(cls)
    _classes[cls.__name__] = cls
    return cls


def _flatten(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {_ARRAY: (value.dtype.str, value.shape, np.ascontiguousarray(value).data)}
    return {type(value).__name__: [getattr(value, name) for name in value.__slots__]}


def _build(pairs: Any) -> Any:
    ((name, fields),) = pairs
    if name == _ARRAY:
        dtype, shape, data = fields
        return np.frombuffer(data, dtype).reshape(shape)
    return _classes[name](*fields)


def encode(value: Any) -> bytes:
    """Messages hold scalars, tuples, arrays and other messages, but no dicts."""
    return msgpack.packb(value, default=_flatten)


def decode(data: bytes) -> Any:
    """Arrays in the result are read-only."""
    return msgpack.unpackb(data, object_pairs_hook=_build, use_list=False)
