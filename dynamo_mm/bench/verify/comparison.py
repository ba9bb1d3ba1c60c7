"""Runs both sides, one after the other, and says how far they are apart."""

import asyncio
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dynamo_mm.bench.verify import served
from dynamo_mm.bench.verify.question import SharedPrompt, read_image, write_text
from dynamo_mm.bench.verify.reference import Reference
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import default_dtype
from dynamo_mm.models.agreement import TOLERANCES, relative_error
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.request import Sampling

_ANSWER_TOKENS = 16
_CHUNK_TOKENS = 512
_PAST_THE_END = 100  # of a chunk or a window
_LONGEST_WINDOW = 4096  # a longer one is passed only when the user asks

Say = Callable[[str], None]


def verify(
    model: Model,
    say: Say,
    *,
    dtype: str = "auto",
    image: Path | None = None,
    text_tokens: int | None = None,
    tolerance: float | None = None,
) -> bool:
    """Raises StartupError where the two cannot be compared."""
    if model.load_speech_format():
        raise StartupError("verify takes models that continue text, and this one transcribes")
    if image and "image" not in model.modalities:
        raise StartupError("this model takes no images, so leave out --image")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = str(default_dtype(device)).removeprefix("torch.") if dtype == "auto" else dtype
    picture = read_image(image) if image else None
    reference, tokenizer = Reference(model.directory), model.load_tokenizer()
    context = model.shape.max_positions
    text = write_text(tokenizer, text_tokens or _usual_length(reference.window, context))
    question = SharedPrompt(text, picture)

    built = asyncio.run(served.build_prompt(model, tokenizer, question))
    if built.prompt.length + _ANSWER_TOKENS > context:
        raise StartupError(
            f"the prompt has {built.prompt.length} tokens and the context {context}; "
            "lower --text-tokens"
        )
    inputs = reference.inputs(question)
    our_ids, their_ids = built.prompt.token_ids.tolist(), inputs["input_ids"][0].tolist()
    if our_ids != their_ids:
        say(_first_difference(our_ids, their_ids, tokenizer))
        return False
    say(f"Prompt: all {len(our_ids):,} tokens are equal.")

    # transformers would take a placeholder in the answer for more media.
    added = [id_ for id_ in tokenizer.added_tokens_decoder if id_ < model.shape.vocab_size]
    sampling = Sampling(_ANSWER_TOKENS, logit_bias=tuple((id_, -1e4) for id_ in added))
    config = EngineConfig(dtype=dtype, max_num_tokens=_CHUNK_TOKENS)
    ours = served.answer(model, config, device, built, sampling)
    say(f"Engine: {dtype} on {device.type}, with {ours.description}.")
    gc.collect()  # the device may not hold both models
    torch.cuda.empty_cache()
    theirs = reference.logits(inputs, ours.token_ids, getattr(torch, dtype), device)

    error, limit = relative_error(ours.logprobs, theirs), tolerance or TOLERANCES[dtype]
    same = int((ours.logprobs.argmax(-1) == theirs.argmax(-1)).sum())
    say(
        f"Logits: the error is {error:.2g}, and the limit {limit:g}. "
        f"The likeliest token is the same at {same} of {len(theirs)} positions."
    )
    return error <= limit


def _usual_length(window: int, context: int) -> int:
    longest = max(_CHUNK_TOKENS, window if window <= _LONGEST_WINDOW else 0)
    return min(longest + _PAST_THE_END, context * 3 // 4)


def _first_difference(ours: list[int], theirs: list[int], tokenizer: Any) -> str:
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    shown = [tokenizer.convert_ids_to_tokens(ids[at : at + 6]) for ids in (ours, theirs)]
    return (
        f"Prompt: we make {len(ours):,} tokens and transformers {len(theirs):,}. "
        f"From token {at:,} on, we have {shown[0]} and it has {shown[1]}."
    )
