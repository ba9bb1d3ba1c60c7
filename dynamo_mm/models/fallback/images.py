"""Pictures, by way of the model's own processor. A layout's grid is (height, width), in pixels.

A tile is the whole picture as it came. The frontend runs the processor on a blank one of that size
to learn the prompt's text, and the worker runs it on the real one.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
import transformers

from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models import adapter
from dynamo_mm.models.config import ModelConfig
from dynamo_mm.models.fallback import placing
from dynamo_mm.models.fallback.architecture import Architecture
from dynamo_mm.models.interface import Processed
from dynamo_mm.models.layers.vit import Steps
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.media import Layout

_LOW_DETAIL_PIXELS = 512 * 512
_SAMPLE_SIZES = ((48, 80), (112, 56))
_SIZES_REMEMBERED = 1024


class Pictures:
    """The processor, and what it makes of pictures."""

    def __init__(self, architecture: Architecture) -> None:
        self.processor = architecture.read(transformers.AutoProcessor)
        self.marker = str(self.processor.image_token)
        self.placeholder_id: int = architecture.config.image_token_id

    def process(self, images: Sequence[PIL.Image.Image], text: str = "{}", **options: Any) -> Any:
        """The model's inputs for `text`, which has a pair of braces for each picture."""
        return self.processor(
            text=[text.format(*[self.marker] * len(images))],
            images=[list(images)],
            add_special_tokens=False,
            return_tensors="pt",
            **options,
        )

    def encode(self, model: Any, inputs: Any) -> torch.Tensor:
        """Whatever the model does to pictures, its text layers get the result in their rows."""

        def intercept(module: Any, args: Any, kwargs: Any) -> None:
            raise _Intercepted(kwargs["inputs_embeds"][0])

        with model.get_decoder().register_forward_pre_hook(intercept, with_kwargs=True):
            try:
                model(**placed(inputs, model), use_cache=False)
            except _Intercepted as caught:
                rows = caught.args[0]
                return rows[(inputs["input_ids"][0] == self.placeholder_id).to(rows.device)]
        raise StartupError("its text layers do not take the pictures' rows")


class _Intercepted(Exception):
    pass


def placed(inputs: Any, model: Any) -> Any:
    table = model.get_input_embeddings().weight
    return inputs.to(table.device, dtype=table.dtype)


class FallbackTower:
    def __init__(self, architecture: Architecture, config: ModelConfig, weights: Weights) -> None:
        kernels = weights.kernels
        with architecture.refusing():
            self._pictures = Pictures(architecture)
            model = architecture.build(kernels.device, kernels.dtype)
            placing.drop_text_layers(model)
            # Plain attention would hold every pair of patches.
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
            self._model = model.to(kernels.device)
            placing.count_rest(model, weights)

    def __call__(self, tiles: Sequence[np.ndarray]) -> Steps[list[torch.Tensor]]:
        embeddings = []
        for tile in tiles:
            inputs = self._pictures.process([PIL.Image.fromarray(tile[0].transpose(1, 2, 0))])
            yield
            embeddings.append(self._pictures.encode(self._model, inputs))
        return embeddings


class _Expansion(NamedTuple):
    text: str
    rows: int
    patches: torch.Tensor | None  # its row of `image_grid_thw`


class FallbackAdapter(adapter.BaseAdapter):
    option_names = frozenset[str]()

    def __init__(self, architecture: Architecture, config: ModelConfig, tokenizer: Any) -> None:
        with architecture.refusing():
            pictures = self._pictures = Pictures(architecture)
            super().__init__(config, tokenizer, pictures.processor.image_processor)
            self._expansion = lru_cache(_SIZES_REMEMBERED)(self._find_expansion)
            self._unloaded = cache(lambda: architecture.build(torch.device("meta"), torch.float32))
            self._has_axes = hasattr(self._unloaded().base_model, "get_rope_index")
            self.markers = {"image": pictures.marker}
            self.placeholder_ids = {"image": pictures.placeholder_id}
            self.reserved_tokens = [pictures.marker, *tokenizer.get_added_vocab()]
            self._check_expansions()

    def process_image(
        self, image: PIL.Image.Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        image = self._bounded(image)
        if low_detail and (excess := math.prod(image.size) / _LOW_DETAIL_PIXELS) > 1:
            image = image.resize(
                (round(image.width / excess**0.5), round(image.height / excess**0.5))
            )
        tiles = adapter.as_tiles([adapter.channels_first(np.asarray(image))])
        return Processed(Layout("image", (image.height, image.width)), tiles)

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        if grid is None:
            raise RequestError("an image embedding needs its grid: the picture's height and width")
        return Layout("image", grid)

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 2)
        if not 0 < math.prod(layout.grid) <= 4 * adapter.MAX_PIXELS:
            raise RequestError("the grid must be a picture's height and width")
        return [self._expansion(layout.grid).rows]

    def expand(self, layout: Layout) -> str:
        return self._expansion(layout.grid).text

    def positions(self, token_ids: np.ndarray, layouts: Sequence[Layout]) -> np.ndarray | None:
        if not (self._has_axes and layouts):
            return None
        ids = torch.tensor(token_ids, dtype=torch.int64)[None]
        grids: Any = [self._expansion(layout.grid).patches for layout in layouts]
        inputs = {"input_ids": ids, "image_grid_thw": torch.cat(grids)}
        return find_positions(self._unloaded(), inputs, self._pictures.placeholder_id).int().numpy()

    def _find_expansion(self, grid: tuple[int, int]) -> _Expansion:
        self._check_aspect(*grid[::-1])
        try:
            inputs = self._pictures.process([_blank(grid)], return_text_replacement_offsets=True)
        except ValueError as error:
            raise RequestError(f"this model's processor refuses the picture: {error}") from error
        ((found,),) = inputs["text_replacement_offsets"]
        rows = int((inputs["input_ids"] == self._pictures.placeholder_id).sum())
        if not rows:
            raise RequestError(f"a picture of {grid[1]}x{grid[0]} is too small for this model")
        return _Expansion(found["replacement"], rows, inputs.get("image_grid_thw"))

    def _check_expansions(self) -> None:
        frame = "Is {} like {}?"
        theirs = self._pictures.process([_blank(size) for size in _SAMPLE_SIZES], frame)
        text = frame.format(*(self._expansion(size).text for size in _SAMPLE_SIZES))
        if (
            self._tokenizer.encode(text, add_special_tokens=False)
            != theirs["input_ids"][0].tolist()
        ):
            raise StartupError(
                "its processor does more to a prompt than write each picture's tokens"
            )


def find_positions(model: Any, inputs: Any, placeholder_id: int) -> torch.Tensor:
    """[3, tokens], for a model whose positions have three axes."""
    ids = inputs["input_ids"]
    positions, _ = model.base_model.get_rope_index(
        input_ids=ids,
        mm_token_type_ids=(ids == placeholder_id).int(),
        image_grid_thw=inputs["image_grid_thw"],
    )
    return positions[:, 0]


def _blank(grid: tuple[int, int]) -> PIL.Image.Image:
    return PIL.Image.new("RGB", grid[::-1])
