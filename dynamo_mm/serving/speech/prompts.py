"""The prompts and sampling settings of a speech model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dynamo_mm.errors import RequestError
from dynamo_mm.media.tiles import build_item
from dynamo_mm.media.voice import RATE
from dynamo_mm.models.interface import SpeechFormat
from dynamo_mm.models.media import Layout
from dynamo_mm.protocol.request import Align, Hint, MediaItem, Prompt, Sampling, TranscriptRules
from dynamo_mm.serving.prompt.builder import BuiltPrompt

_PLACEHOLDER, _PADDING = 0, 1  # the model reads neither id
LEAST_OMITTED = 3 * RATE // 2  # samples


class SpeechPrompts:
    def __init__(self, form: SpeechFormat, tokenizer: Any) -> None:
        self.form = form
        self._tokenizer = tokenizer.backend_tokenizer
        self._lead = [_PLACEHOLDER] * form.rows + [_PADDING] * (form.text_start - form.rows)

    def language_code(self, given: str) -> str:
        """Takes a code, a tag such as en-US, or an English name."""
        names = self.form.language_names
        wanted = given.strip().lower().replace("_", "-").partition("-")[0]
        for code, name in names.items():
            if wanted in (code, name):
                return code
        raise RequestError(
            f"This model does not know the language {given!r}. It has: {', '.join(sorted(names))}.",
            param="language",
        )

    def context(self, text: str) -> list[int]:
        """The end of a user's prompt. Below the added tokens, no text is a control token."""
        form, tokenizer = self.form, self._tokenizer
        if not text.strip():
            return []
        words = tokenizer.pre_tokenizer.pre_tokenize_str(" " + text.strip())
        tokens = [token.id for word, _ in words for token in tokenizer.model.tokenize(word)]
        return tokens[-form.longest_context :]

    def opening(self, context: Sequence[int], language: str, task: str) -> list[int]:
        """It always asks for times: without them, a model skips and repeats more."""
        form = self.form
        named = [form.language_tokens[language]] if form.language_tokens else []
        previous = [form.previous, *context] if context else []
        return [*previous, form.start, *named, *form.tasks[task]]

    def aligning(
        self, opening: Sequence[int], spoken: Sequence[int], samples: int
    ) -> tuple[list[int], Align]:
        """A prompt's text that holds a transcript, and what asks for the times of its tokens."""
        form = self.form
        rows = max(1, samples * form.rows // form.window)
        first = form.text_start + len(opening) + 1
        alignment = Align(form.text_start, first, rows, form.alignment_heads)
        return [*opening, form.no_times, *spoken], alignment

    def build(
        self,
        samples: np.ndarray,
        text: Sequence[int],
        salt: str,
        alignment: Align | None,
        draft: Sequence[int],
    ) -> BuiltPrompt:
        rows = self.form.rows
        audio = build_item(Layout("audio", (rows,)), [samples], [rows], salt)
        item = MediaItem(audio.identifier, 0, rows, _PLACEHOLDER, audio.tiles)
        hints = (Hint("prediction", np.array(draft, np.int32)),) if draft else ()
        token_ids = np.array([*self._lead, *text], np.int32)
        prompt = Prompt(token_ids, (item,), None, salt, hints=hints, sound=samples)
        return BuiltPrompt(prompt, {d.key: d for d in audio.data}, ("audio",), inspection=alignment)

    def transcribing(self, room: int, temperature: float, seed: int, cut_at: int) -> Sampling:
        """`cut_at` is the length of a piece that was cut from a long recording, or else 0.

        A model leaves out a last phrase that may go on beyond its window. But such a piece ends
        in a pause, so a phrase that starts well before that has to be written.
        """
        form = self.form
        times = form.first_time, form.latest_first_time
        last_open = form.first_time + (cut_at - LEAST_OMITTED) * form.rows // form.window
        return Sampling(
            room,
            temperature,
            seed=seed,
            stop_token_ids=(form.end,),
            logprobs=0,
            transcript=TranscriptRules(form.end, *times, form.never, form.never_first, last_open),
            is_paced=not cut_at,
        )

    def one_of(self, tokens: Sequence[int]) -> Sampling:
        """Gives the likeliest of `tokens`, with the model's own logprob."""
        return Sampling(1, allowed_token_ids=tuple(tokens), logprobs=0)
