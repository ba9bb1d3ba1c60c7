"""`transformers`' own `generate`, run in this process, as a server to compare with."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from dynamo_mm.bench.plan import LoadPlan, Query, TimedReply
from dynamo_mm.bench.results import ServerInfo
from dynamo_mm.client.terminal import one_line
from dynamo_mm.errors import StartupError


class _TokenClock:
    """A streamer for `generate`, which passes it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        del self.times[0]


class TransformersBaseline:
    is_baseline = True

    def __init__(self, label: str, model: str) -> None:
        self.info = ServerInfo(label=label, address="transformers", model=model)
        try:
            self._processor = AutoProcessor.from_pretrained(model)
            self._model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.bfloat16)
        except (OSError, ValueError) as error:
            raise StartupError(f"transformers cannot load {model}: {one_line(error)}") from error
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")

    def run(self, plan: LoadPlan, on_reply: Callable[[], None]) -> list[TimedReply]:
        replies = []
        for user in plan.users:
            for request in user.requests:
                assert isinstance(request, Query)  # it is given only chats
                replies.append(self._generate(request))
                on_reply()
        return replies

    def _generate(self, request: Query) -> TimedReply:
        # Like a server, it is timed from the encoded image, so preprocessing counts.
        reply = TimedReply(request.max_tokens, sent=perf_counter())
        inputs = self._processor.apply_chat_template(
            [_with_image_parts(message) for message in request.messages],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._model.device, dtype=torch.bfloat16)
        clock = _TokenClock()
        self._model.generate(
            **inputs,
            do_sample=False,
            min_new_tokens=request.max_tokens,
            max_new_tokens=request.max_tokens,
            streamer=clock,
        )
        reply.token_times = clock.times
        reply.finished = clock.times[-1]
        reply.prompt_tokens = inputs["input_ids"].shape[1]
        reply.output_tokens = len(clock.times)
        return reply


def _with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = [
        {"type": "image", "url": part["image_url"]["url"]} if "image_url" in part else part
        for part in message["content"]
    ]
    return message | {"content": parts}
