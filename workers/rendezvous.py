"""The store through which ranks find each other, kept in Ray's own key-value table.

torch's TCP store would take a port on every interface and look its peers' names up.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from ray.experimental import internal_kv

from dynamo_mm.engine.parallel.collectives import PATIENCE

_POLL_SECONDS = 0.01


class RayStore(dist.Store):
    def __init__(self, group: str) -> None:
        super().__init__()
        self._group = group

    def set(self, key: str, value: Any) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self._group)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return internal_kv._internal_kv_get(key, namespace=self._group)

    def check(self, keys: Sequence[str]) -> bool:
        return all(internal_kv._internal_kv_exists(key, namespace=self._group) for key in keys)

    def wait(self, keys: Sequence[str], timeout: Any = PATIENCE) -> None:
        deadline = time.monotonic() + timeout.total_seconds()
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no rank has set {', '.join(keys)}")
            time.sleep(_POLL_SECONDS)

    def clone(self) -> dist.Store:
        return self
