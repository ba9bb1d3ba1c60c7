"""A prompt as the model sees it: for each token its id, its position and its media row."""

import bisect
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dynamo_mm.protocol.blocks import cut_to_length, pruned_spans
from dynamo_mm.protocol.request import MediaItem, Prompt

TEXT = -1


class TileSpan(NamedTuple):
    """The tokens that cannot be computed without a tile."""

    start: int
    end: int
    key: bytes


class PrunedSpan(NamedTuple):
    start: int
    end: int
    item: MediaItem


class TokenLayout:
    """Rows are numbered through all tiles of the prompt, in order."""

    def __init__(self, prompt: Prompt, two_way_tokens: Collection[int] = ()) -> None:
        self._prompt = prompt
        self._two_way_tokens = list(two_way_tokens)
        self.tiles = [tile for item in prompt.items for tile in item.tiles]
        self.tile_spans: list[TileSpan] = []
        # Until `prune` is called for one of these, the arrays are wrong inside it.
        self.unpruned: list[PrunedSpan] = []

        self._all_rows = np.full(len(prompt.token_ids), TEXT, np.int64)
        first_row = 0
        for item, start, end in pruned_spans(prompt):
            span = slice(item.offset, item.offset + item.length)
            slots = np.flatnonzero(prompt.token_ids[span] == item.placeholder_id)
            self._all_rows[span][slots] = first_row + np.arange(sum(t.rows for t in item.tiles))
            if item.dropped_rows:
                self.unpruned.append(PrunedSpan(start, end, item))
                self.tile_spans += [TileSpan(start, end, tile.key) for tile in item.tiles]
            else:
                row = 0
                for tile in item.tiles:
                    first, last = start + slots[row], start + slots[row + tile.rows - 1]
                    self.tile_spans.append(TileSpan(int(first), int(last) + 1, tile.key))
                    row += tile.rows
            first_row += len(slots)

        self.token_ids = cut_to_length(prompt, prompt.token_ids)
        self.rows = cut_to_length(prompt, self._all_rows)
        # With one axis the survivors of pruning close ranks; with three they keep their places.
        self.positions = (
            np.arange(prompt.length)[None]
            if prompt.positions is None
            else cut_to_length(prompt, prompt.positions)
        )
        self.output_shift = int(self.positions[:, -1].max()) + 1 - prompt.length
        self.item_ends = [end for _, _, end in pruned_spans(prompt)]
        # Tokens that see each other, and so are computed in one step.
        self._whole_spans = self._find_whole_spans() if two_way_tokens and self.tiles else []
        self.longest_whole_span = max(map(len, self._whole_spans), default=0)

    def whole_span_across(self, cut: int) -> range | None:
        """The one that a chunk would divide by ending there."""
        index = bisect.bisect_right(self._whole_spans, cut, key=lambda span: span.stop)
        span = self._whole_spans[index] if index < len(self._whole_spans) else None
        return span if span and span.start < cut else None

    def visible_ends(self, start: int, end: int) -> np.ndarray:
        """As `AttentionBatch.visible_ends`, for a chunk whose clips have been pruned."""
        ends = np.arange(start + 1, end + 1, dtype=np.int32)
        if self._whole_spans:
            part = slice(start, end)
            for run in runs_of(self._is_two_way(part)):
                ends[run.start : run.stop] = start + run.stop
        return ends

    def prune(self, span: PrunedSpan, kept_rows: np.ndarray) -> None:
        """`kept_rows` is a mask over the item's rows."""
        source = slice(span.item.offset, span.item.offset + span.item.length)
        target = slice(span.start, span.end)
        keep = self._all_rows[source] == TEXT
        keep[~keep] = kept_rows
        self.token_ids[target] = self._prompt.token_ids[source][keep]
        self.rows[target] = self._all_rows[source][keep]
        if self._prompt.positions is not None:
            self.positions[:, target] = self._prompt.positions[:, source][:, keep]
        self.unpruned.remove(span)

    def _is_two_way(self, part: slice) -> np.ndarray:
        return (self.rows[part] != TEXT) & np.isin(self.token_ids[part], self._two_way_tokens)

    def _find_whole_spans(self) -> list[range]:
        is_two_way = self._is_two_way(slice(None))
        for start, end, item in self.unpruned:  # where their runs will lie is not yet known
            is_two_way[start:end] = item.placeholder_id in self._two_way_tokens
        return runs_of(is_two_way)


def runs_of(mask: np.ndarray) -> list[range]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [range(*pair) for pair in edges.reshape(-1, 2).tolist()]
