"""Opens the stores that a worker's settings ask for, under keys that name all that made a page."""

import hashlib
import logging
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch
import xxhash

from dynamo_mm.engine.cache.memory import GIB
from dynamo_mm.engine.loading import Loaded
from dynamo_mm.engine.tiers.folder import PageFolder
from dynamo_mm.engine.tiers.stores import DiskStore, HostStore, PageStore
from dynamo_mm.models.loading.cache import code_digest
from dynamo_mm.models.registry import Model
from dynamo_mm.models.sources.folder import files_of_weights, stamps_of
from dynamo_mm.transfer.interface import EMBEDDINGS, cache_regions

logger = logging.getLogger(__name__)

Stamps = dict[str, list[int]]
_DIGESTS = "0" * 32
_DIGEST_BYTES = 16


def stamp(model: Model) -> Stamps:
    """Call it before loading. A tower scales pixels by the processor's settings, so they count."""
    settings = sorted(model.directory.glob("*process*.json"))
    return stamps_of([*files_of_weights(model.directory), *settings])


def open_stores(loaded: Loaded, stamps: Stamps) -> list[PageStore]:
    config, stores = loaded.config, list[PageStore]()
    if loaded.on_gpu and config.host_cache_size:
        stores.append(HostStore(config.host_cache_size))
    has_pages = len(loaded.embeddings) or (loaded.pools and config.enable_block_reuse)
    if config.disk_cache_gb != 0 and has_pages:
        cap = int(config.disk_cache_gb * GIB) if config.disk_cache_gb else None
        folder = PageFolder(config.disk_cache_dir, cap, config.disk_cache_hours * 3600)
        try:
            folder.identity()  # it fails sooner than hashing the weights
            stores.append(DiskStore(folder, _makers(loaded, stamps, folder)))
        except OSError as error:
            logger.warning("This worker keeps nothing in --disk-cache-dir: %s", error)
    return stores


def _makers(loaded: Loaded, stamps: Stamps, folder: PageFolder) -> dict[str, object]:
    kernels, config = loaded.kernels, loaded.config
    versions = [code_digest()]
    for package in ("transformers", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(package))
    is_gpu = loaded.on_gpu
    common = (
        loaded.model.identity,
        [_digest(Path(path), own, folder) for path, own in stamps.items()],
        versions,
        torch.cuda.get_device_name() if is_gpu else torch.backends.cpu.get_cpu_capability(),
        (kernels.description, kernels.dtype, config.quantization, config.enable_lora),
    )
    of_kv = common, loaded.describe("").fingerprint, config.tensor_parallel_size
    pools = cache_regions(loaded.pools).items()
    return {EMBEDDINGS: common} | {name: (of_kv, p.shape[1:], p.dtype) for name, p in pools}


def _digest(path: Path, stamp: list[int], folder: PageFolder) -> bytes:
    """Of the whole file, which `Model.identity` only samples. It is read once for each change."""
    name = f"{_DIGESTS}-{xxhash.xxh3_128_hexdigest(ascii((path.resolve(), stamp)).encode())}"
    if not (is_known := folder.load(name, [digest := bytearray(_DIGEST_BYTES)])):
        with path.open("rb") as file:
            digest[:] = hashlib.file_digest(file, xxhash.xxh3_128).digest()
    if stamps_of([path])[str(path)] != stamp:
        raise OSError(f"{path} changed while it was loaded")
    with suppress(OSError):
        folder.renew(name) if is_known else folder.save(name, [digest], lambda: True)
    return bytes(digest)
