"""The host memory that holds embedding rows, page by page."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch

from dynamo_mm.engine.tiles.embedding_cache import CachedTile


class EmbeddingArena:
    def __init__(self, pages: torch.Tensor) -> None:
        """`pages` is [pages, page_rows, width]."""
        self.pages = pages
        self._rows = pages.flatten(0, 1)

    def rows_of(self, entry: CachedTile) -> np.ndarray:
        page_rows = self.pages.shape[1]
        rows = np.asarray(entry.pages)[:, None] * page_rows + np.arange(page_rows)
        return rows.ravel()[: entry.tile.rows]

    def read(self, rows: np.ndarray) -> torch.Tensor:
        return self._rows.index_select(0, torch.from_numpy(rows))

    def write(self, entry: CachedTile, embedding: torch.Tensor) -> bool:
        """Return whether the embedding has the tile's shape, and so was written."""
        fits = embedding.shape == (entry.tile.rows, self._rows.shape[1])
        if fits:
            rows = torch.from_numpy(self.rows_of(entry))
            self._rows.index_copy_(0, rows, embedding.to(self._rows))
        return fits

    def rows_to_keep(self, clip: Iterable[CachedTile], dropped: int) -> np.ndarray:
        """Efficient Video Sampling (arXiv 2510.14624) drops the rows that changed least.

        Gives a mask over all rows of two or more frames. The first stays whole.
        """
        frames = (self.read(self.rows_of(entry)).float() for entry in clip)
        change = [1 - torch.cosine_similarity(now, last, dim=-1) for last, now in pairwise(frames)]
        scores = torch.cat([torch.full_like(change[0], torch.inf), *change])
        order = scores.argsort(descending=True, stable=True)
        keep = np.zeros(len(scores), bool)
        keep[order[: len(scores) - dropped].numpy()] = True
        return keep
