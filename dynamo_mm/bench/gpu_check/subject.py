"""A Qwen2.5-VL checkpoint with random weights, and a prompt for it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf

from dynamo_mm.protocol.request import MediaItem, Prompt, Tile, TileData

_CELLS = (12, 20)  # of the image: not square, and several windows
_TEXT_TOKENS = 100
_PLAIN_IDS = 200  # below any special token


def seven_billion() -> Any:
    text = {
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e6,
            "mrope_section": [16, 24, 24],
        },
    }
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    return tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision)


def write_checkpoint(config: Any, device: torch.device, folder: Path) -> None:
    torch.manual_seed(0)
    with device:
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    _image_processor(config).save_pretrained(folder)


def plain_ids(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(_PLAIN_IDS, size=count, dtype=np.int32)


class ImagePrompt:
    """An image and then text, in the form that our engine takes and in that of transformers."""

    def __init__(self, config: Any) -> None:
        self._config = config
        cell = config.vision_config.patch_size * config.vision_config.spatial_merge_size
        shape = (3, _CELLS[0] * cell, _CELLS[1] * cell)
        self._pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        self.tile = TileData(b"image".ljust(16), self._pixels[None])

        rows, placeholder = _CELLS[0] * _CELLS[1], config.image_token_id
        image = [config.vision_start_token_id, *[placeholder] * rows, config.vision_end_token_id]
        ids = np.array([*image, *plain_ids(_TEXT_TOKENS)], np.int32)
        cells = 1 + np.indices((1, *_CELLS)).reshape(3, -1)
        after = np.tile(cells.max() + 1 + np.arange(1 + _TEXT_TOKENS), (3, 1))
        positions = np.hstack([np.zeros((3, 1)), cells, after]).astype(np.int32)
        item = MediaItem(self.tile.key, 1, rows, placeholder, (Tile(self.tile.key, rows),))
        self.prompt = Prompt(ids, (item,), positions)

    def inputs(self, answer: list[int]) -> dict[str, torch.Tensor]:
        ids = torch.tensor([[*self.prompt.token_ids.tolist(), *answer]])
        is_image = ids == self._config.image_token_id
        image = _image_processor(self._config)(self._pixels, do_resize=False, return_tensors="pt")
        return {"input_ids": ids, "mm_token_type_ids": is_image.int(), **image}


def _image_processor(config: Any) -> Any:
    return tf.Qwen2VLImageProcessorPil(patch_size=config.vision_config.patch_size)
