"""Transfers through Ray's object store, for hosts without NIXL.

An offer is an immutable copy, so a read that returns at all has returned the right bytes.
"""

import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import ray
import torch

from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import PageRead

logger = logging.getLogger(__name__)

_FETCH_SECONDS = 30.0


class ObjectStoreTransport:
    """Lives in a named Ray actor whose method `offered(token)` returns `self.offered(token)`."""

    name = "ray"

    def __init__(self, regions: Mapping[str, torch.Tensor], actor_name: str) -> None:
        self._regions = dict(regions)
        self._actor_name = actor_name
        self._copies: dict[str, ray.ObjectRef] = {}
        self._tokens: dict[str, list[str]] = {}
        self._readers = ThreadPoolExecutor(4, thread_name_prefix="object-store")

    def offer(self, lease: str, region: str, pages: Sequence[int]) -> bytes:
        token = uuid.uuid4().hex
        copy = self._regions[region][list(pages)].cpu()
        self._copies[token] = ray.put(copy.view(torch.uint8).numpy())
        self._tokens.setdefault(lease, []).append(token)
        # A reference that left Ray as bytes would never be freed, so readers ask for it by name.
        return codec.encode((self._actor_name, token))

    def offered(self, token: str) -> list[ray.ObjectRef]:
        return [self._copies[token]]

    def revoke(self, lease: str) -> None:
        for token in self._tokens.pop(lease, ()):
            del self._copies[token]

    def read(self, read: PageRead, done: Callable[[bool], None]) -> None:
        self._readers.submit(lambda: done(self._copy(read)))

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _copy(self, read: PageRead) -> bool:
        actor_name, token = codec.decode(read.offer)
        target, pages = self._regions[read.region], list(read.pages)
        try:
            owner = ray.get_actor(actor_name)
            (reference,) = owner.offered.remote(token).future().result(_FETCH_SECONDS)
            data = reference.future().result(_FETCH_SECONDS)[read.first : read.first + len(pages)]
            source = torch.tensor(data, device=target.device)
            if read.stripe:
                runs, source_start, target_start, length = read.stripe
                source = source.view(len(pages), runs, -1).narrow(2, source_start, length)
                target = target.view(torch.uint8).view(len(target), runs, -1)
                target = target.narrow(2, target_start, length)
            target[pages] = source.view(target.dtype)
        except Exception as error:  # whatever went wrong, the engine must hear that the read ended
            logger.warning("A read from the object store failed: %s", type(error).__name__)
            return False
        return True
