"""The two places to which a worker copies its pages: its host's memory, and a disk."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np

from dynamo_mm.engine.tiers.page_bytes import Parts
from dynamo_mm.engine.tiers.source import PageName
from dynamo_mm.transfer.interface import EMBEDDINGS, cache_region

if TYPE_CHECKING:
    from dynamo_mm.engine.tiers.folder import PageFile, PageFolder

# Routers go by these regions' keys.
_ROUTED = cache_region(0), EMBEDDINGS


class PageStore(Protocol):
    """Any thread may read. One thread calls the rest, of which `save` and `tidy` may raise."""

    tier: str
    capacity: int  # in bytes

    def takes(self, region: str) -> bool: ...

    def holds(self, name: PageName) -> bool: ...

    def load(self, name: PageName, parts: Parts) -> bool: ...

    def renew(self, name: PageName) -> bool:
        """Count it as used just now. Returns whether it is held."""

    def save(self, name: PageName, parts: Parts, is_intact: Callable[[], bool]) -> bool:
        """`is_intact` is asked last, whether the parts stayed unchanged."""

    def tidy(self) -> None: ...


class HostStore:
    tier = "host"

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._pages: OrderedDict[PageName, np.ndarray] = OrderedDict()  # oldest first
        self._held = 0

    def takes(self, region: str) -> bool:
        return region != EMBEDDINGS  # which are in host memory anyway

    def holds(self, name: PageName) -> bool:
        return name in self._pages

    def load(self, name: PageName, parts: Parts) -> bool:
        if (content := self._pages.get(name)) is None:
            return False
        for part, piece in zip(parts, content, strict=True):
            part[:] = piece
        return True

    def renew(self, name: PageName) -> bool:
        if is_held := name in self._pages:
            self._pages.move_to_end(name)
        return is_held

    def save(self, name: PageName, parts: Parts, is_intact: Callable[[], bool]) -> bool:
        content = np.stack(parts)
        if content.nbytes > self.capacity or not is_intact():
            return False
        self._pages[name] = content
        self._held += content.nbytes
        while self._held > self.capacity:
            self._held -= self._pages.popitem(last=False)[1].nbytes
        return True

    def tidy(self) -> None:
        pass


class DiskStore:
    tier = "disk"

    def __init__(self, folder: "PageFolder", makers: Mapping[str, object]) -> None:
        """`makers` has, for each region, all that its bytes depend on besides a page's key."""
        self._folder = folder
        self._spaces = {
            region: hashlib.sha256(repr((region, maker)).encode()).hexdigest()[:32]
            for region, maker in makers.items()
        }
        self._routed = {self._spaces[region] for region in _ROUTED if region in makers}
        self.identity = folder.identity() + self._spaces[EMBEDDINGS]
        self.capacity = folder.capacity(0)  # until `tidy` has counted its files
        self._lock = threading.Lock()
        self._keys: set[bytes] = set()
        self._changes: dict[bytes, bool] = {}
        folder.on_listing = self._note_listing

    def takes(self, region: str) -> bool:
        return region in self._spaces

    def holds(self, name: PageName) -> bool:
        return self._folder.holds(self._file(name))

    def load(self, name: PageName, parts: Parts) -> bool:
        return self._note(name, is_held=self._folder.load(self._file(name), parts))

    def renew(self, name: PageName) -> bool:
        return self._note(name, is_held=self._folder.renew(self._file(name)))

    def save(self, name: PageName, parts: Parts, is_intact: Callable[[], bool]) -> bool:
        return self._note(name, is_held=self._folder.save(self._file(name), parts, is_intact))

    def tidy(self) -> None:
        self.capacity = self._folder.tidy()

    def keys(self) -> tuple[bytes, ...]:
        """For routers. What other workers have written or removed shows here only in time."""
        with self._lock:
            return tuple(self._keys)

    def take_changes(self) -> dict[bytes, bool]:
        with self._lock:
            changes, self._changes = self._changes, {}
        return changes

    def _file(self, name: PageName) -> str:
        return f"{self._spaces[name[0]]}-{name[1].hex()}"

    def _note(self, name: PageName, *, is_held: bool) -> bool:
        region, key = name
        with self._lock:
            if region in _ROUTED and is_held != (key in self._keys):
                self._keys ^= {key}
                self._changes[key] = is_held
        return is_held

    def _note_listing(self, files: list["PageFile"]) -> None:
        names = (file.name.partition("-") for file in files)
        keys = {bytes.fromhex(key) for space, _, key in names if space in self._routed}
        with self._lock:
            self._changes |= {key: key in keys for key in keys ^ self._keys}
            self._keys = keys
