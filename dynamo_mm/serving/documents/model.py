"""Has a model read one picture, and once more in another way if it does not come to an end."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

from dynamo_mm.serving.documents.loops import loop_start
from dynamo_mm.serving.documents.recipes import Recipe

# From a picture, a prompt and a chat's options to pieces of text, each with whether it was cut off.
Write = Callable[[bytes, str, dict[str, Any]], AsyncGenerator[tuple[str, bool]]]

# The seed keeps the second one repeatable too.
_TRIES: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.4, "repetition_penalty": 1.1, "seed": 0},
)
_MOST_TOKENS = 8192  # of a page, where the context is far longer
_CHARACTERS_PER_CHECK = 128


class Transcript(NamedTuple):
    text: str
    fault: str | None = None  # the text is then what came before it


@dataclass(frozen=True)
class PageModel:
    recipe: Recipe
    edge: int  # the long side, in pixels, at which it wants a page
    dpi: float | None  # in the place of that
    max_model_len: int | None
    write: Write

    async def read(
        self, picture: bytes, prompt: str, draft: str = "", **options: Any
    ) -> Transcript:
        """Raises `RequestError`."""
        options["skip_special_tokens"] = not self.recipe.needs_special_tokens
        if (self.max_model_len or 0) > 2 * _MOST_TOKENS:
            options.setdefault("max_tokens", _MOST_TOKENS)
        if draft:
            options["prediction"] = {"type": "content", "content": draft}
        tries = []
        for sampling in _TRIES:
            tries.append(await self._stream(picture, prompt, options | sampling))
            if tries[-1].fault is None:
                return tries[-1]
        return tries[0]

    async def _stream(self, picture: bytes, prompt: str, options: dict[str, Any]) -> Transcript:
        text, checked, is_cut = "", 0, False
        async with aclosing(self.write(picture, prompt, options)) as pieces:
            async for piece, is_last in pieces:
                text, is_cut = text + piece, is_cut or is_last
                if len(text) >= checked + _CHARACTERS_PER_CHECK:
                    checked = len(text)
                    if (start := loop_start(text)) is not None:
                        return Transcript(text[:start], "The model kept repeating itself.")
        return Transcript(text, "The model's answer reached the token limit." if is_cut else None)
