"""Holds a model with our attention to its own plain forward pass, before it serves anyone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Kernels
from dynamo_mm.kernels.batch import view_caches
from dynamo_mm.models.agreement import TOLERANCES, relative_error
from dynamo_mm.models.caches import CacheGroup
from dynamo_mm.models.fallback import images, survey
from dynamo_mm.models.interface import Decoder, Step

_TEXT = "The ferry left at nine, and by noon the {} of the harbour had gone grey. " * 3
_SMALL_REACHES = {"sliding_window": 7, "attention_chunk_size": 16}
LONGEST_REACH = max(_SMALL_REACHES.values())
_CHUNKS = 5
_MOST_COMPARED = 64
_TOKENS_PER_TIE = 16
_BLOCK = 16


@dataclass(frozen=True)
class Sample:
    token_ids: torch.Tensor
    positions: torch.Tensor
    rows: torch.Tensor | None  # for the tokens that `is_media`
    is_media: torch.Tensor
    compared: torch.Tensor  # token indices
    logits: torch.Tensor
    has_experts: bool


@contextmanager
def small_reaches(model: Any) -> Iterator[None]:
    """A short input then passes every window, as masks are made from the config at each step."""
    text = model.config.get_text_config()
    own = {name: size for name in _SMALL_REACHES if (size := getattr(text, name, None))}
    text.update({name: _SMALL_REACHES[name] for name in own})
    yield
    text.update(own)


def take_sample(model: Any, tokenizer: Any, pictures: images.Pictures | None, axes: int) -> Sample:
    """Runs the model as transformers would, on the whole input at once."""
    device, rows = model.get_input_embeddings().weight.device, None
    if pictures is None:
        inputs = tokenizer([_TEXT.replace("{}", "lights")], return_tensors="pt")
        inputs = {"input_ids": inputs["input_ids"].to(device)}
    else:
        cells = np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8)
        picture = PIL.Image.fromarray(cells).resize((112, 112))
        inputs = pictures.process([picture], _TEXT.replace("{}", "lights", 2) + "And then?")
        inputs, rows = images.placed(inputs, model), pictures.encode(model, inputs)
    ids = inputs["input_ids"][0]
    positions = torch.arange(len(ids), device=device).expand(axes, -1)
    if pictures and axes > 1:
        positions = images.find_positions(model, inputs, pictures.placeholder_id)
    compared = torch.linspace(0, len(ids) - 1, _MOST_COMPARED, device=device).long().unique()
    output = model(**inputs, use_cache=False, logits_to_keep=compared)
    is_media = ids == (pictures.placeholder_id if pictures else -1)
    has_experts = bool(getattr(model.config.get_text_config(), "num_experts_per_tok", 0))
    logits = survey.wanted_logits(output, compared)
    return Sample(ids, positions, rows, is_media, compared, logits, has_experts)


def compare(
    decoder: Decoder, sample: Sample, caches: tuple[CacheGroup, ...], kernels: Kernels
) -> None:
    """In chunks, each of them batched behind another sequence's token."""
    length, found = len(sample.token_ids), []
    blocks = length // _BLOCK + 1
    shapes = (group.pool(blocks + 1, _BLOCK, kernels.dtype) for group in caches)
    pools = [torch.zeros_like(pool, device=kernels.device) for pool in shapes]
    tables = [[[blocks], range(blocks)]] * len(pools)
    for chunk in torch.arange(length, device=kernels.device).tensor_split(_CHUNKS):
        tokens = torch.cat([chunk[:1] * 0, chunk])
        media = None
        if sample.rows is not None:
            where = sample.is_media[tokens].nonzero()[:, 0]
            media = where, sample.rows[sample.is_media.cumsum(0)[tokens[where]] - 1]
        views = view_caches(pools, [1, len(chunk)], [1, int(chunk[-1]) + 1], tables)
        wanted = torch.isin(chunk, sample.compared).nonzero()[:, 0] + 1
        step = Step(sample.token_ids[tokens], sample.positions[:, tokens], media, views, wanted)
        found.append(decoder.logits(decoder.forward(step)))
    ours, theirs = torch.cat(found).cpu().numpy(), sample.logits.cpu().numpy()
    error = relative_error(ours, theirs)
    if sample.has_experts and kernels.dtype != torch.float32:
        # At a near tie, rounding gives a token other experts. A wrong attention shows in many.
        alike = (ours - theirs).var(-1).argsort()[: len(ours) - len(ours) // _TOKENS_PER_TIE]
        error = relative_error(ours[alike], theirs[alike])
    limit = TOLERANCES[str(kernels.dtype).removeprefix("torch.")]
    if not error <= limit:
        subject = "text" if sample.rows is None else "a picture"
        raise StartupError(
            f"on {subject}, in chunks and with our attention, its logits differ from those of its "
            f"plain forward pass by {error:.2g}, where the limit is {limit:g}"
        )
