"""A worker's pages as plain bytes, for threads other than the engine's."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from dynamo_mm.engine.tiers.source import Page

Parts = Sequence[np.ndarray]


class PageBytes:
    """On a CPU it runs no torch operator, which would start a second team of threads."""

    def __init__(self, regions: Mapping[str, torch.Tensor]) -> None:
        self.slots = {name: pool.flatten(1).view(torch.uint8) for name, pool in regions.items()}
        self._arrays = {name: pool.numpy() for name, pool in self.slots.items() if pool.is_cpu}
        gpu = next((pool.device for pool in regions.values() if pool.is_cuda), None)
        self.is_on_gpu = gpu is not None
        self._stream = torch.cuda.Stream(gpu) if gpu else None

    def get(self, page: Page) -> Parts:
        """They may be the slots themselves."""
        if page.region in self._arrays:
            return self._views(page)
        with torch.cuda.stream(self._stream):
            return [self.slots[page.region][slot].cpu().numpy() for slot in page.slots]

    def fill(self, page: Page, load: Callable[[Parts], bool]) -> bool:
        """`load` writes into what it is given, and says whether that is whole."""
        if page.region in self._arrays:
            return load(self._views(page))
        pool = self.slots[page.region]
        staged = torch.empty(len(page.slots), pool.shape[1], dtype=torch.uint8, pin_memory=True)
        if is_whole := load(list(staged.numpy())):
            with torch.cuda.stream(self._stream):
                for slot, part in zip(page.slots, staged, strict=True):
                    pool[slot].copy_(part)
        return is_whole

    def _views(self, page: Page) -> Parts:
        array = self._arrays[page.region]
        size = array.shape[1]
        return [array[slot, : page.nbytes - at * size] for at, slot in enumerate(page.slots)]
