"""For each family, the tensors that TensorRT-LLM's own input processor would make of a picture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dynamo_mm.errors import RequestError
from dynamo_mm.models.config import ModelConfig, read_image_settings
from dynamo_mm.models.layers import vit

Items = Sequence[Sequence[np.ndarray]]  # the pixels of each tile of each image or clip
Normalize = Callable[[np.ndarray], torch.Tensor]
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class LibraryFamily:
    pixels: Callable[[ModelConfig, Normalize, Items], Tensors] | None = None
    statistics: tuple[Sequence[float], Sequence[float]] = vit.CLIP_STATISTICS
    pixel_dtype: torch.dtype = torch.float32  # its processor rounds every step to this
    # Its model can take a prompt's media only all at once, and either as pixels or as embeddings.
    whole_prompts: bool = False


def normalizer(config: ModelConfig, family: LibraryFamily) -> Normalize:
    settings, dtype = read_image_settings(config.directory), family.pixel_dtype
    mean, deviation = (
        torch.tensor(settings.get(name, default), dtype=dtype).view(-1, 1, 1)
        for name, default in zip(("image_mean", "image_std"), family.statistics, strict=True)
    )
    scale = settings.get("rescale_factor", 1 / 255)
    return lambda pixels: torch.tensor(pixels).to(dtype).mul_(scale).sub_(mean).div_(deviation)


def _qwen_pixels(config: ModelConfig, normalize: Normalize, items: Items) -> Tensors:
    """A clip's frame groups go as images too, which is all the same to the tower.

    In a batch with both kinds, TensorRT-LLM would put every image's rows before every clip's.
    """
    patch, merge = config.vision["patch_size"], config.vision["spatial_merge_size"]
    group = config.vision["temporal_patch_size"]
    rows, grids = [], []
    for tile in (tile for item in items for tile in item):
        down, across = tile.shape[2] // patch, tile.shape[3] // patch
        frames = normalize(tile).expand(group, -1, -1, -1)
        cells = frames.reshape(group, 3, down // merge, merge, patch, across // merge, merge, patch)
        rows.append(cells.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(down * across, -1))
        grids.append((1, down, across))
    return {"pixel_values": torch.cat(rows), "image_grid_thw": torch.tensor(grids)}


def _llama4_pixels(config: ModelConfig, normalize: Normalize, items: Items) -> Tensors:
    return {"pixel_values": normalize(np.concatenate([tile for item in items for tile in item]))}


def _llava_next_pixels(config: ModelConfig, normalize: Normalize, items: Items) -> Tensors:
    from transformers.image_processing_utils import select_best_resolution

    side = config.vision["image_size"]
    crops, sizes = [], []
    for overview, *rest in items:
        if not rest:
            raise RequestError('TensorRT-LLM cannot take "detail": "low" for this model.')
        canvas, kept = rest[0]
        _, height, width = canvas.shape
        # It finds the canvas and its margins from the picture's size, so any that gives them does.
        size = (
            min(height, int(kept[0].any(axis=1).sum()) + 1),
            min(width, int(kept[0].any(axis=0).sum()) + 1),
        )
        pinpoints = config.top["image_grid_pinpoints"]
        if tuple(select_best_resolution(size, pinpoints)) != (height, width):
            raise RequestError("TensorRT-LLM cannot take a picture of this shape for this model.")
        squares = canvas.reshape(3, -1, side, width // side, side).transpose(1, 3, 0, 2, 4)
        crops.append(normalize(np.concatenate([overview, squares.reshape(-1, 3, side, side)])))
        sizes.append(size)
    padded = torch.nn.utils.rnn.pad_sequence(crops, batch_first=True)
    return {"pixel_values": padded, "image_sizes": torch.tensor(sizes)}


# By the model_type in config.json.
FAMILIES = {
    "llama": LibraryFamily(),
    "qwen2": LibraryFamily(),
    "qwen3": LibraryFamily(),
    "qwen2_vl": LibraryFamily(_qwen_pixels),
    "qwen2_5_vl": LibraryFamily(_qwen_pixels),
    "qwen3_vl": LibraryFamily(_qwen_pixels),
    "llava_next": LibraryFamily(_llava_next_pixels),
    "llama4": LibraryFamily(
        _llama4_pixels, vit.HALF_STATISTICS, torch.bfloat16, whole_prompts=True
    ),
}
