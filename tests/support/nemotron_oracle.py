"""transformers' Nemotron model, on frames that are sampled and resized as we document.

The model takes only one kind of media at a time, so it is given all items' features as images'.
"""

import numpy as np
import torch
import transformers as tf
from torchvision.transforms.v2 import functional as tv
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni import (
    convert_image_to_patches,
)
from transformers.video_utils import VideoMetadata

from tests.support.oracle import Oracle
from tests.support.tiny_mixtures import NATIVE


def _resize_bytes(pixels, height, width):
    return tv.resize(pixels.byte(), [height, width], tv.InterpolationMode.BICUBIC)


def _media(messages):
    parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
    return [part for part in parts if part["type"] != "text"]


def _sample(part):
    """Two frames a second, spread evenly from the first to the last."""
    frames, fps = torch.tensor(np.stack(part["video"])).permute(0, 3, 1, 2), part["fps"]
    count = max(1, min(int(len(frames) / fps * min(2, fps)), 128))
    numbers = np.linspace(0, len(frames) - 1, count).astype(int).tolist()
    return frames[numbers], VideoMetadata(len(frames), fps, frames_indices=numbers)


def _model_inputs(token_ids, tiles):
    inputs = tf.BatchFeature({"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)})
    if tiles:
        inputs["mm_encoder_outputs"] = {"image": BaseModelOutputWithPooling(pooler_output=tiles)}
    return inputs


class OmniOracle(Oracle):
    def __init__(self, directory):
        super().__init__(directory)
        self.processor.image_processor.resize = lambda pixels, size, **_: _resize_bytes(
            pixels, size.height, size.width
        ).float()

    @torch.inference_mode()
    def inputs(self, messages, **image_options):
        tiles = []
        for part in _media(messages):
            one = super().inputs([{"role": "user", "content": [part]}], **image_options)
            if part["type"] == "image":
                found = self.model.get_image_features(one["pixel_values"], one["image_grid_hw"])
                tiles += found.pooler_output
            else:
                pixels = one["pixel_values_videos"]
                (rows,) = self.model.get_video_features(pixels).pooler_output
                tiles += rows.chunk(pixels.shape[1])
        return _model_inputs(super().inputs(messages, **image_options)["input_ids"], tiles)

    def _sampled(self, part):
        frames, metadata = _sample(part)
        width, height = self.processor.video_processor._compute_target_patches(*frames.shape[2:])
        return _resize_bytes(frames, 4 * height, 4 * width), metadata


class TiledOracle(Oracle):
    """transformers has no V2 processor. Tiles are InternVL's; the prompt is as published."""

    def __init__(self, directory):
        super().__init__(directory / NATIVE)
        self._tiler = tf.GotOcr2ImageProcessor(size={"height": 32, "width": 32})

    @torch.inference_mode()
    def inputs(self, messages, max_num_tiles=4):
        rest = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        text, tiles = "", []
        for part in _media(messages):
            before, rest = rest.split(f"<{part['type']}>", 1)
            if part["type"] == "image":
                pixels = self._pixels([part["image"]], max_num_tiles)
                text += f"{before}<img>{'<image>' * 16 * len(pixels)}</img>"
            else:
                frames, metadata = _sample(part)
                pixels, step = self._pixels(list(frames), 1), int(1000 / metadata.fps)
                text += f"{before}This is a video:\n" + "".join(
                    f"Frame {n} sampled at {number * step / 1000:.2f} seconds: "
                    f"<img>{'<image>' * 16}</img>\n"
                    for n, number in enumerate(metadata.frames_indices, 1)
                )
            patches = convert_image_to_patches(pixels, 4).flatten(0, 1)
            grids = torch.full((len(pixels), 2), 8)
            tiles += self.model.get_image_features(patches, grids).pooler_output
        return _model_inputs(self.tokenizer(text + rest, return_tensors="pt")["input_ids"], tiles)

    def _pixels(self, images, most):
        tiling = {"crop_to_patches": True, "max_patches": most}
        return self._tiler(images, return_tensors="pt", **tiling)["pixel_values"]


ORACLES = {"nemotron_h_omni": OmniOracle, "NemotronH_Nano_VL_V2": TiledOracle}
