"""Writes panels of bfloat16 in the 12 bits of float12.h."""

from collections.abc import Iterable

import numpy as np
import torch

from dynamo_mm.kernels.cpu.huge_pages import HugePageArena

_NO_UNIT = 0xFFFF
# Of a panel's weights. Most trained matrices need far fewer, and a pruned one far more.
_MOST_PATCHED = 0.01


def narrowed(parts: Iterable[torch.Tensor], arena: HugePageArena) -> torch.Tensor | None:
    """From int32 [panels, pairs, outputs]. None if too many weights would need a patch."""
    bodies, patches = [], []
    for part in parts:
        body, own = _narrowed(part)
        if max(map(len, own)) > _MOST_PATCHED * 2 * part[0].numel() or len(part[0]) > 4 * _NO_UNIT:
            return None
        bodies += list(body)
        patches += own
    words, outputs = bodies[0].shape
    spare = max(map(len, patches)) // outputs + 1
    data = arena.empty((len(bodies), spare + words, outputs), torch.int32)
    for panel, body, fixes in zip(data.numpy().view(np.uint32), bodies, patches, strict=True):
        panel[:spare], panel[spare:] = _NO_UNIT << 16, body
        panel.flat[: len(fixes)] = fixes
    return data


def _narrowed(words: torch.Tensor) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each panel's bases and units, and its patches."""
    panels, _, outputs = words.shape
    ordered = words.unflatten(2, (-1, 4)).unflatten(1, (-1, 2)).transpose(2, 3).contiguous()
    values = ordered.numpy().view(np.uint16).reshape(panels, -1, 4 * outputs)
    lows, highs = values.astype(np.uint8).view(np.uint32), (values >> 8).astype(np.uint8)
    sizes = (highs & 127).view(np.int8)
    both_pairs = sizes.max(1).reshape(panels, -1, 2, 4, 2)
    largest = np.broadcast_to(both_pairs.max((2, 4), keepdims=True), both_pairs.shape)
    bases = (largest - 7).clip(min=0).reshape(panels, 1, -1)
    sizes -= bases

    patched = np.flatnonzero(sizes < 0)
    owners, within = np.divmod(patched, highs[0].size)
    units, places = np.divmod(within, 8 * outputs)
    patches = units << 16 | places << 8 | highs.flat[patched]
    sizes.flat[patched] = 0

    nibbles = sizes.view(np.uint32) | highs.view(np.uint32) >> 4 & 0x08080808
    three = lows[:, 0::2], lows[:, 1::2], nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    body = np.stack(three, axis=2).reshape(panels, -1, outputs)
    ends = owners.searchsorted(range(1, panels))
    return np.concatenate([bases.view(np.uint32), body], axis=1), np.split(patches, ends)
