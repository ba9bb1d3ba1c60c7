"""From a `Prompt` to the inputs of `LLM.generate_async`.

Left to itself, TensorRT-LLM turns a prompt with media back into text, tokenizes that again and
resizes the pictures again. A user's text could then become special tokens, and a Qwen-VL prompt
that came as ids would get no positions. So `PreparedInputs` takes the place of its input processor,
and gives the model exactly what the frontend made.
"""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensorrt_llm.inputs.multimodal import MultimodalInput

from dynamo_mm.engine.trtllm.families import LibraryFamily, normalizer
from dynamo_mm.errors import RequestError
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.messages import Compute
from dynamo_mm.protocol.request import Prompt, TileData

_PREPARED = "prepared"
_WITHOUT_TOWER = "TLLM_MULTIMODAL_DISAGGREGATED"


class PreparedInputs:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer  # `LLM.tokenizer` looks here

    def __call__(self, inputs: Mapping[str, Any], sampling_params: Any) -> tuple[list[int], Any]:
        return inputs[_PREPARED]


class InputBuilder:
    def __init__(self, model: Model, family: LibraryFamily) -> None:
        self._config = model.config
        self._shape = model.shape
        self._family = family
        self._normalize = normalizer(model.config, family)
        self._has_tower = os.environ.get(_WITHOUT_TOWER) != "1"

    def with_media(self, command: Compute, tiles: Mapping[bytes, TileData]) -> dict[str, Any]:
        """Arguments for a request that computes its prompt. It is slow for a long clip."""
        prompt = command.prompt
        token_ids = np.concatenate([prompt.token_ids, np.array(command.output, np.int32)])
        data, extra = self._positions(command), {}
        if prompt.items:
            data |= self._media(prompt, tiles)
            slots = [
                item.offset + np.flatnonzero(span == item.placeholder_id)
                for item in prompt.items
                for span in [token_ids[item.offset : item.offset + item.length]]
            ]
            # Its models take the ids beyond the vocabulary for media.
            token_ids[np.concatenate(slots)] = self._shape.vocab_size + 1
            if not self._family.whole_prompts:
                extra["multimodal_input"] = _identify(prompt, slots)
        return _arguments(token_ids.tolist(), data, extra, prompt.salt)

    def without_media(self, command: Compute) -> dict[str, Any]:
        """Arguments for a request that receives its KV.

        Its placeholders say nothing of their pictures, so the salt keeps its blocks apart.
        """
        prompt = command.prompt
        salt = prompt.salt
        if prompt.items:
            salt = repr((salt, [(item.offset, item.identifier.hex()) for item in prompt.items]))
        token_ids = [*prompt.token_ids.tolist(), *command.output]
        return _arguments(token_ids, self._positions(command), {}, salt)

    def _positions(self, command: Compute) -> dict[str, Any]:
        if self._shape.position_axes == 1:
            return {}
        prompt = command.prompt
        given = prompt.positions
        given = np.tile(np.arange(prompt.length), (3, 1)) if given is None else given
        following = int(given[:, -1].max()) + 1
        output = np.tile(following + np.arange(len(command.output)), (3, 1))
        positions = torch.tensor(np.concatenate([given, output], axis=1), dtype=torch.int64)
        shift = torch.tensor([[following - prompt.length]], dtype=torch.int32)
        ids = positions[:, None]
        return {"mrope_config": {"mrope_position_ids": ids, "mrope_position_deltas": shift}}

    def _media(self, prompt: Prompt, tiles: Mapping[bytes, TileData]) -> dict[str, Any]:
        items = [[tiles[tile.key] for tile in item.tiles] for item in prompt.items]
        ready = [tile.embedding for item in items for tile in item if tile.embedding is not None]
        if not ready:
            if not self._has_tower:
                raise RequestError(f"With {_WITHOUT_TOWER}=1, TensorRT-LLM takes only embeddings.")
            assert self._family.pixels is not None
            pixels: Any = [[tile.pixels for tile in item] for item in items]
            return {"image": self._family.pixels(self._config, self._normalize, pixels)}
        if len(ready) < sum(map(len, items)):
            raise RequestError(
                "TensorRT-LLM cannot take embeddings and other media in one request."
            )
        if self._family.whole_prompts and self._has_tower:
            raise RequestError(
                f"TensorRT-LLM takes embeddings for this model only with {_WITHOUT_TOWER}=1."
            )
        # Some of its models tell a media request by its pixels. With embeddings they go unread.
        unread = {"pixel_values": torch.zeros(1, 1)}
        return {"multimodal_embedding": torch.from_numpy(np.concatenate(ready)), "image": unread}


def _identify(prompt: Prompt, slots: list[np.ndarray]) -> MultimodalInput:
    """Block reuse and chunking need a hash and a place for each unbroken run of placeholders."""
    hashes, starts, lengths = [], [], []
    for item, own in zip(prompt.items, slots, strict=True):
        for number, run in enumerate(np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)):
            digest = hashlib.sha256(item.identifier + number.to_bytes(4)).digest()
            hashes.append(np.frombuffer(digest, np.int32).tolist())
            starts.append(int(run[0]))
            lengths.append(len(run))
    return MultimodalInput.from_components(hashes, starts, lengths)


def _arguments(
    token_ids: list[int], data: dict[str, Any], extra: dict[str, Any], salt: str
) -> dict[str, Any]:
    inputs: dict[str, Any] = {"prompt_token_ids": token_ids}
    if data:
        # Only an input that has a text, and no ids, reaches the input processor.
        inputs = {"prompt": _PREPARED, _PREPARED: (token_ids, {"multimodal_data": data, **extra})}
    # It hashes the salt as UTF-8, which a lone surrogate is not.
    return {"inputs": inputs, "cache_salt": ascii(salt) if salt else None}
