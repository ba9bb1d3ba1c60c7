"""What a `context_only` request leaves for its `generation_only` half. No router opens it."""

import dataclasses
from typing import Any, NamedTuple, Self

import msgpack
from tensorrt_llm.llmapi import DisaggregatedParams


class Handoff(NamedTuple):
    """With neither field, the decode worker computes the prompt itself."""

    fields: dict[str, Any] | None = None  # of `DisaggregatedParams`
    last_token: int | None = None  # the answer ended at once, and no KV is kept for it

    @classmethod
    def of(cls, params: Any) -> Self:
        """Tensor handles hold only on their own host, and the decode worker makes its own."""
        names = (field.name for field in dataclasses.fields(params))
        return cls({name: getattr(params, name) for name in names if "_handle" not in name})

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*msgpack.unpackb(data))

    def encode(self) -> bytes:
        return msgpack.packb(self)

    def for_generation(self) -> DisaggregatedParams:
        return DisaggregatedParams(**(self.fields or {}) | {"request_type": "generation_only"})
