"""Our side: the frontend's prompt, and the engine's log-probabilities."""

import base64
import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dynamo_mm.bench.local_engine import LocalEngine
from dynamo_mm.bench.verify.question import SharedPrompt
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.media.offline import own_pipeline
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.request import Sampling
from dynamo_mm.serving.ask import Chat, Parts, Utterance
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.prompt.builder import BuiltPrompt, PromptBuilder


@dataclass(frozen=True)
class ServedAnswer:
    token_ids: list[int]
    logprobs: np.ndarray  # [tokens, vocabulary]
    description: str  # of the kernels


async def build_prompt(model: Model, tokenizer: Any, question: SharedPrompt) -> BuiltPrompt:
    adapter, context = model.load_adapter(tokenizer), model.shape.max_positions
    vocabulary = Vocabulary(tokenizer, model.shape.vocab_size)
    async with own_pipeline(model, adapter) as media:
        builder = PromptBuilder(tokenizer, vocabulary, adapter, media, {})
        if not (tokenizer.chat_template or question.image):
            return await builder.plain(question.text, "", context, add_special_tokens=True)
        return await builder.chat(Chat([Utterance("user", _content(question))]), "", context)


def _content(question: SharedPrompt) -> Parts:
    if question.image is None:
        return question.text
    file = io.BytesIO()
    question.image.save(file, "BMP")
    url = "data:image/bmp;base64," + base64.b64encode(file.getvalue()).decode()
    return [MediaPart("image_url", url, param="--image"), question.text]


def answer(
    model: Model,
    config: EngineConfig,
    device: torch.device,
    built: BuiltPrompt,
    sampling: Sampling,
) -> ServedAnswer:
    length, size = built.prompt.length + sampling.max_tokens, model.shape.vocab_size
    config = replace(config, max_seq_len=length, kv_max_tokens=2 * length, max_batch_size=1)
    engine = LocalEngine(model, config, device, tower=bool(built.assets))
    tokens = engine.answer(built.prompt, replace(sampling, logprobs=size), tiles=built.assets)
    logprobs = np.empty((len(tokens), size))
    for row, token in zip(logprobs, tokens, strict=True):
        ids, values = zip(*token.top_logprobs, strict=True)
        row[list(ids)] = values
    return ServedAnswer([token.token_id for token in tokens], logprobs, engine.kernels.description)
