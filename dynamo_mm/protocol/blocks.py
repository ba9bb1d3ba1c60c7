"""KV block hashes, which workers cache by and the router routes by."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from dynamo_mm.protocol.request import MediaItem, Prompt


def pruned_spans(prompt: Prompt) -> Iterator[tuple[MediaItem, int, int]]:
    """Each item with its start and end among the tokens that the model sees."""
    dropped = 0
    for item in prompt.items:
        start = item.offset - dropped
        dropped += item.dropped_rows
        yield item, start, item.offset + item.length - dropped


def cut_to_length(prompt: Prompt, columns: np.ndarray) -> np.ndarray:
    """A copy of per-token values without each pruned span's tail.

    Which rows really go is known only after encoding; outside the spans this is already exact.
    """
    if not prompt.items:
        return columns.copy()
    keep = np.ones(len(prompt.token_ids), bool)
    for item in prompt.items:
        end = item.offset + item.length
        keep[end - item.dropped_rows : end] = False
    return columns[..., keep]


def scored_tokens(prompt: Prompt) -> np.ndarray:
    """A mask of those that have a probability: all but the first, and those that media spans."""
    mask = np.ones(len(prompt.token_ids), bool)
    mask[0] = False
    for item in prompt.items:
        mask[item.offset : item.offset + item.length] = False
    return mask


class BlockHashes:
    """A chain: each hash stands for its block and for everything before it."""

    def __init__(self, prompt: Prompt, block_size: int, scope: str = "") -> None:
        """Chains of different scopes share nothing."""
        self.values: list[bytes] = []
        self._block_size = block_size
        self._prompt_length = prompt.length
        self._tokens = bytearray(cut_to_length(prompt, prompt.token_ids).astype("<i4").tobytes())
        self._root = hashlib.sha256(repr((prompt.salt, scope, prompt.adapter)).encode()).digest()
        # Placeholders are the same for every picture, so its identity enters where it starts.
        self._media: dict[int, bytes] = {}
        for item, start, _ in pruned_spans(prompt):
            block = start // block_size
            mark = item.identifier + start.to_bytes(4, "little")
            self._media[block] = self._media.get(block, b"") + mark

    def extend(self, output: Sequence[int] = ()) -> list[bytes]:
        """Hash every block that the prompt and `output` now fill, and return all hashes."""
        size = self._block_size
        full_blocks = (self._prompt_length + len(output)) // size
        if full_blocks > len(self.values):
            seen = len(self._tokens) // 4 - self._prompt_length
            self._tokens += np.array(output[seen:], "<i4").tobytes()
            for block in range(len(self.values), full_blocks):
                parent = self.values[-1] if block else self._root
                tokens = self._tokens[block * size * 4 : (block + 1) * size * 4]
                digest = hashlib.sha256(parent + tokens + self._media.get(block, b"")).digest()
                self.values.append(digest)
        return self.values
