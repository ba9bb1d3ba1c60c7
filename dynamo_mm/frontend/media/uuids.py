"""Clients' own names for media that they have sent before."""

import hashlib
from collections import OrderedDict

_MAX_NAMES = 100_000


class Uuids:
    """A uuid only points at a content hash. It is never a cache key itself."""

    def __init__(self) -> None:
        self._digests: OrderedDict[bytes, bytes] = OrderedDict()

    def find(self, uuid: str, salt: bytes) -> bytes | None:
        name = _name(uuid, salt)
        if name in self._digests:
            self._digests.move_to_end(name)
        return self._digests.get(name)

    def bind(self, uuid: str, salt: bytes, digest: bytes) -> None:
        self.forget(uuid, salt)
        self._digests[_name(uuid, salt)] = digest
        if len(self._digests) > _MAX_NAMES:
            self._digests.popitem(last=False)

    def forget(self, uuid: str, salt: bytes) -> None:
        self._digests.pop(_name(uuid, salt), None)


def _name(uuid: str, salt: bytes) -> bytes:
    text = uuid.encode(errors="surrogatepass")
    return hashlib.sha256(hashlib.sha256(salt).digest() + text).digest()
