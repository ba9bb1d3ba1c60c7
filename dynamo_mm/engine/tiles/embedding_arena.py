"""The host memory that holds embedding rows, page by page."""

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
        return self._rows[torch.from_numpy(rows)]

    def write(self, entry: CachedTile, embedding: torch.Tensor) -> bool:
        """Return whether the embedding has the tile's shape, and so was written."""
        fits = embedding.shape == (entry.tile.rows, self._rows.shape[1])
        if fits:
            self._rows[torch.from_numpy(self.rows_of(entry))] = embedding.to(self._rows)
        return fits
