"""Our side: the frontend's prompt, and the engine's log-probabilities."""

import base64
import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dynamo_mm.bench.verify.question import Question
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.interface import Engine
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.errors import StartupError
from dynamo_mm.media.offline import own_pipeline
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.messages import Compute, Failed, NeedAssets, Output, Supply
from dynamo_mm.protocol.request import Generate, Sampling, TileData, Token
from dynamo_mm.serving.ask import Chat, Parts, Utterance
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.prompt.builder import BuiltPrompt, PromptBuilder
from dynamo_mm.transfer.interface import NoTransport

_JOB = "verify"


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    logprobs: np.ndarray  # [tokens, vocabulary]
    description: str  # of the kernels


async def build_prompt(model: Model, tokenizer: Any, question: Question) -> BuiltPrompt:
    adapter, context = model.load_adapter(tokenizer), model.shape.max_positions
    vocabulary = Vocabulary(tokenizer, model.shape.vocab_size)
    async with own_pipeline(model, adapter) as media:
        builder = PromptBuilder(tokenizer, vocabulary, adapter, media, {})
        if not (tokenizer.chat_template or question.image):
            return await builder.plain(question.text, "", context, add_special_tokens=True)
        return await builder.chat(Chat([Utterance("user", _content(question))]), "", context)


def _content(question: Question) -> Parts:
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
) -> Answer:
    length, size = built.prompt.length + sampling.max_tokens, model.shape.vocab_size
    config = replace(config, max_seq_len=length, kv_max_tokens=2 * length, max_batch_size=1)
    loaded = load(model, config, Needs(tower=bool(built.assets)), device)
    engine = TorchEngine(loaded, lambda _: NoTransport())
    try:
        tokens = _generate(engine, built, replace(sampling, logprobs=size))
    finally:
        engine.close()
    logprobs = np.empty((len(tokens), size))
    for row, token in zip(logprobs, tokens, strict=True):
        ids, values = zip(*token.top_logprobs, strict=True)
        row[list(ids)] = values
    return Answer([token.token_id for token in tokens], logprobs, loaded.kernels.description)


def _generate(engine: Engine, built: BuiltPrompt, sampling: Sampling) -> list[Token]:
    engine.submit(Compute(_JOB, _JOB, built.prompt, Generate(sampling)))
    tokens: list[Token] = []
    while not (tokens and tokens[-1].finish_reason):
        engine.wait(1)
        for event in engine.step().events:
            if isinstance(event, NeedAssets):
                for key in event.keys:
                    tile = built.assets[key]
                    assert isinstance(tile, TileData)
                    engine.submit(Supply(_JOB, tile))
            elif isinstance(event, Output):
                tokens.append(event.token)
            elif isinstance(event, Failed):
                raise StartupError(f"the engine failed: {event.reason}")
    return tokens
