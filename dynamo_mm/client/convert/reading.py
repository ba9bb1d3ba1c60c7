"""Has a server read one page, and once more in another way if it does not come to an end."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

from dynamo_mm.client.connection import Connection
from dynamo_mm.client.convert.loops import loop_start
from dynamo_mm.client.convert.recipes import Recipe
from dynamo_mm.client.media import Image
from dynamo_mm.client.options import request_body

# The seed keeps the second one repeatable too.
_TRIES: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.4, "repetition_penalty": 1.1, "seed": 0},
)
_MOST_TOKENS = 8192  # of a page, where the context is far longer
_CHARACTERS_PER_CHECK = 128


class PageText(NamedTuple):
    text: str
    fault: str | None = None  # the text is then what came before it


async def read_page(
    connection: Connection, picture: bytes, layer: str, recipe: Recipe, card: Mapping[str, Any]
) -> PageText:
    """`layer` is the page's own text, and `card` the model's. Raises `RequestError`."""
    prompt: list[Any] = [Image(picture, "high"), *filter(None, [recipe.prompt])]
    options: Any = {"skip_special_tokens": not recipe.needs_special_tokens, "model": card["id"]}
    if (card.get("max_model_len") or 0) > 2 * _MOST_TOKENS:
        options["max_tokens"] = _MOST_TOKENS
    if layer:
        options["prediction"] = {"type": "content", "content": layer}
    readings = []
    for sampling in _TRIES:
        body = request_body(prompt, options | sampling, stream=True)
        readings.append(await _stream(connection, body))
        if readings[-1].fault is None:
            break
    text, fault = readings[0] if readings[-1].fault else readings[-1]
    try:
        return PageText(await asyncio.to_thread(recipe.to_markdown, text), fault)
    except ValueError as error:
        return PageText("", fault or f"The model's answer could not be read: {error}.")


async def _stream(connection: Connection, body: bytes) -> PageText:
    text, checked, is_cut = "", 0, False
    async with aclosing(connection.events("/v1/chat/completions", body)) as events:
        async for event in events:
            for choice in event["choices"]:
                text += choice["delta"].get("content") or ""
                is_cut |= choice["finish_reason"] == "length"
            if len(text) >= checked + _CHARACTERS_PER_CHECK:
                checked = len(text)
                if (start := loop_start(text)) is not None:
                    return PageText(text[:start], "The model kept repeating itself.")
    return PageText(text, "The model's answer reached the token limit." if is_cut else None)
