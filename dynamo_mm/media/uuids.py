"""Clients' own names for media that they have sent before."""

import hashlib
import json
from collections import OrderedDict

from dynamo_mm.media.parts import Kind

_MAX_NAMES = 100_000


class Uuids:
    """A uuid only points at a content hash. It is never a cache key itself."""

    def __init__(self) -> None:
        self._digests: OrderedDict[bytes, tuple[bytes, Kind]] = OrderedDict()

    def find(self, uuid: str, salt: str) -> tuple[bytes, Kind] | None:
        name = _name(uuid, salt)
        if name in self._digests:
            self._digests.move_to_end(name)
        return self._digests.get(name)

    def bind(self, uuid: str, salt: str, digest: bytes, kind: Kind) -> None:
        self.forget(uuid, salt)
        self._digests[_name(uuid, salt)] = digest, kind
        if len(self._digests) > _MAX_NAMES:
            self._digests.popitem(last=False)

    def forget(self, uuid: str, salt: str) -> None:
        self._digests.pop(_name(uuid, salt), None)


def _name(uuid: str, salt: str) -> bytes:
    return hashlib.sha256(json.dumps([salt, uuid]).encode()).digest()
