"""Ready embeddings: our own versioned file, and the forms that Dynamo and vLLM take."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch

from dynamo_mm.errors import RequestError
from dynamo_mm.media.tensor_files import TensorFile
from dynamo_mm.models.media import Layout

FORMAT = "dynamo-mm-embeddings"
FORMAT_VERSION = "1"
EMBEDS, GRID = "image_embeds", "image_grid_thw"
TOKENS, OFFSETS = "image_special_tokens", "image_special_token_offsets"

_MAX_VALUE = 65504  # float16's largest; more could overflow into other requests' batches
_MAX_PATCHES_PER_ROW = 64
_MAX_TOKENS = 4096
_MAX_SECONDS = 10**7


@dataclass(frozen=True)
class Embedded:
    """One item. It has a layout if it came in our own file, and else at most a grid or tokens."""

    tensor: torch.Tensor  # [..., width]
    layout: Layout | None = None
    grid: tuple[int, ...] | None = None
    tokens: dict[int, int] | None = None  # the ids between its rows, by offset in the item

    @property
    def rows(self) -> int:
        return math.prod(self.tensor.shape[:-1])


def serialize(items: Sequence[tuple[Layout, torch.Tensor]], model_identity: str) -> bytes:
    """Each tensor is [rows, width], before any pruning."""
    metadata = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "model": model_identity,
        "layouts": json.dumps([asdict(layout) for layout, _ in items]),
    }
    tensors = {f"item.{index}": tensor.contiguous() for index, (_, tensor) in enumerate(items)}
    return safetensors.torch.save(tensors, metadata)


def find_items(file: TensorFile, model_identity: str, width: int) -> list[Embedded]:
    """Checks everything but the values, and copies nothing."""
    if file.metadata.get("format") == FORMAT:
        items = _own_items(file, model_identity)
    else:
        items = _foreign_items(file)
    for item in items:
        _check_tensor(item.tensor, width)
        grid = item.layout.grid if item.layout else item.grid or ()
        # A family's adapter may do work in proportion to the grid before it sees the mismatch.
        if math.prod(max(1, side) for side in grid) > item.rows * _MAX_PATCHES_PER_ROW:
            raise RequestError(f"The embedding's {item.rows} rows are too few for its grid.")
    return items


def checked_values(item: Embedded) -> np.ndarray:
    """float32 [rows, width]."""
    values = item.tensor.to(torch.float32).reshape(item.rows, -1).numpy(force=True)
    if not (values.min() >= -_MAX_VALUE and values.max() <= _MAX_VALUE):
        raise RequestError(f"The embedding holds NaN, infinity or a value beyond ±{_MAX_VALUE}.")
    return values


def _check_tensor(tensor: torch.Tensor, width: int) -> None:
    if not tensor.is_floating_point():
        raise RequestError(f"The embedding has the type {tensor.dtype}, but must be of floats.")
    if tensor.ndim not in (2, 3) or tensor.shape[-1] != width or not tensor.numel():
        raise RequestError(
            f"The embedding has the shape {list(tensor.shape[:8])}, but this model takes "
            f"[rows, {width}] or [tiles, rows, {width}], with at least one row."
        )


def _own_items(file: TensorFile, model_identity: str) -> list[Embedded]:
    if file.metadata.get("version") != FORMAT_VERSION:
        raise RequestError(
            f"The embedding file is not of format version {FORMAT_VERSION}, which this server "
            "reads. Write it again with the server's version of `dynamo-mm encode`."
        )
    if file.metadata.get("model") != model_identity:
        raise RequestError(
            "The embedding file was made with another model or revision than the one served. "
            "Write it again with `dynamo-mm encode --model`."
        )
    try:
        layouts = [_layout(**entry) for entry in json.loads(file.metadata["layouts"])]
        if not layouts or len(layouts) != len(file.tensors):
            raise ValueError
        return [Embedded(file.tensors[f"item.{i}"], layout) for i, layout in enumerate(layouts)]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise RequestError("The embedding file's list of items is damaged.") from None


def _layout(modality: Any, grid: Any, times: Any, duration: Any) -> Layout:
    if not (
        modality in ("image", "video", "audio")
        and len(grid) <= 8
        and all(type(side) is int and side >= 0 for side in grid)
        and all(0 <= seconds <= _MAX_SECONDS for seconds in (*times, duration))
    ):
        raise ValueError
    return Layout(modality, tuple(grid), tuple(map(float, times)), float(duration))


def _foreign_items(file: TensorFile) -> list[Embedded]:
    tensors = file.tensors
    names = [name for name in ("mm_embeddings", EMBEDS) if name in tensors] or list(tensors)
    if len(names) != 1:
        raise RequestError(
            "An embedding file must hold one tensor, or name its embeddings mm_embeddings."
        )
    tensor = tensors[names[0]]
    if {TOKENS, OFFSETS} & {*tensors, *file.lists}:
        return [Embedded(tensor, tokens=_special_tokens(file))]
    if GRID not in tensors:
        return [Embedded(tensor)]
    grids = _grids(tensors[GRID])
    if len(grids) == 1:
        return [Embedded(tensor, grid=grids[0])]
    # Several images, one after the other, each with rows in proportion to its patches.
    patches = [math.prod(grid) for grid in grids]
    total = sum(patches)
    if tensor.ndim != 2 or any(len(tensor) * count % total for count in patches):
        raise RequestError(f"The embedding's rows do not divide among the images of {GRID}.")
    pieces = tensor.split([len(tensor) * count // total for count in patches])
    return [Embedded(piece, grid=grid) for piece, grid in zip(pieces, grids, strict=True)]


def _special_tokens(file: TensorFile) -> dict[int, int]:
    def integers(name: str) -> list[Any]:
        values, tensor = file.lists.get(name, []), file.tensors.get(name)
        if tensor is not None and tensor.numel() <= _MAX_TOKENS:
            values = tensor.flatten().tolist()
        if not values or any(type(value) is not int for value in values):
            raise RequestError(f"{name} must hold 1 to {_MAX_TOKENS} integers.")
        return values

    ids, offsets = integers(TOKENS), integers(OFFSETS)
    if not len(ids) == len(offsets) == len(set(offsets)):
        raise RequestError(f"{OFFSETS} must give each of {TOKENS} a place of its own.")
    return dict(zip(offsets, ids, strict=True))


def _grids(tensor: torch.Tensor) -> list[tuple[int, ...]]:
    if (
        tensor.dtype not in (torch.int32, torch.int64)
        or tensor.shape[-1:] not in ((2,), (3,))
        or not 0 < tensor.numel() <= 3 * 4096
        or tensor.min() < 1
    ):
        raise RequestError(f"{GRID} must hold a grid of positive integers for each image.")
    return [tuple(grid) for grid in tensor.reshape(-1, tensor.shape[-1]).tolist()]
