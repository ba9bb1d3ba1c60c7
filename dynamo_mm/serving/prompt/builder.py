"""Builds the prompt of a chat or of a plain completion."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from dynamo_mm.errors import RequestError, StartupError, too_long
from dynamo_mm.media.parts import MediaOptions, MediaPart, PreparedMedia
from dynamo_mm.media.pipeline import MediaPipeline
from dynamo_mm.models.interface import MediaAdapter
from dynamo_mm.offload import offload
from dynamo_mm.protocol.request import AssetSource, Hint, Inspection, MediaItem, Prompt
from dynamo_mm.serving.ask import Chat
from dynamo_mm.serving.output.markup import HERMES_CALLS, THINK_TAGS, Thinking
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.prompt.conversation import Slot, Turn, count_characters, turns_of
from dynamo_mm.serving.prompt.encoder import TextEncoder
from dynamo_mm.serving.prompt.template import ChatTemplate

# About 3 ms of tokenizing. Shorter work costs less than handing it to a thread on a busy machine.
_INLINE_CHARACTERS = 8192
_INLINE_PARTS = 256
_HINT_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class BuiltPrompt:
    prompt: Prompt
    assets: Mapping[bytes, AssetSource] = field(default_factory=dict)
    modalities: tuple[str, ...] = ()  # of each item
    thinking: Thinking = Thinking.NEVER
    media_seconds: float = 0.0
    page_text: str = ""  # of its documents
    inspection: Inspection | None = None


class PromptBuilder:
    """`limit` is the context length. A prompt just over it is left for the caller to refuse."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        adapter: MediaAdapter | None,
        media: MediaPipeline,
        template_defaults: Mapping[str, Any],
        page_text: bool = False,
    ) -> None:
        self._page_text = page_text
        self._template_defaults = template_defaults
        self._vocabulary = vocabulary
        self._adapter = adapter
        self._media = media
        markers = adapter.markers if adapter else {}
        reserved = adapter.reserved_tokens if adapter else ()
        self._markers = re.compile("(" + "|".join(map(re.escape, markers.values())) + ")")
        self._encoder = TextEncoder(tokenizer, [*reserved, *markers.values()])
        self._template = ChatTemplate(tokenizer, markers) if tokenizer.chat_template else None
        self.call_format = self._template.call_format if self._template else HERMES_CALLS
        self.thought_format = self._template.thought_format if self._template else THINK_TAGS
        variables = self._template.variables if self._template else set()
        self.takes_effort = bool(variables & {"reasoning_effort", "enable_thinking"})
        self.reasons = bool(self._template and self._template.reasons)
        for name in template_defaults.keys() - variables - {"enable_thinking"}:
            raise StartupError(f"--default-chat-template-kwargs: the template never reads {name}")

    async def plain(
        self, source: str | list[int], salt: str, limit: int, *, add_special_tokens: bool
    ) -> BuiltPrompt:
        """A raw prompt has no template around it, so the special tokens in it are meant."""

        def build() -> BuiltPrompt:
            ids = source
            if isinstance(ids, str):
                ids = self._encoder.encode(ids, limit, add_special_tokens=add_special_tokens)
            self._vocabulary.check(ids, "prompt")
            return BuiltPrompt(Prompt(np.array(ids, np.int32), salt=salt))

        return await offload(len(source) > _INLINE_CHARACTERS, build)

    def guard(self, value: Any) -> Any:
        return self._encoder.guard(value)

    async def chat(
        self,
        chat: Chat,
        salt: str,
        limit: int,
        render: Callable[[list[Turn]], str] | None = None,
        known: dict[int, list[PreparedMedia]] | None = None,
        spare: int = 0,
    ) -> BuiltPrompt:
        """`render` takes the place of the template and its options.

        `known` keeps the items of each media part, for a later call with fewer of these messages.
        Pages go without their text if it would not leave `spare` tokens for the answer.
        """
        template, options = None if render else self._template, {}
        if template:
            options = {**self._template_defaults, **_template_options(chat, template)}
        elif not render:
            raise RequestError("This model has no chat template. Use /v1/completions.")
        pieces = sum(
            1 + len(m.calls) + (0 if isinstance(m.content, str) else len(m.content))
            for m in chat.messages
        )
        has_json = chat.tools.offered or any(m.calls for m in chat.messages)
        turns, tools, characters = await offload(
            bool(pieces > _INLINE_PARTS or has_json or chat.options.chat_template_kwargs),
            lambda: _read(chat),
        )
        if characters > limit * self._vocabulary.longest_token:
            raise too_long(f"over {characters // self._vocabulary.longest_token}", limit)

        started = perf_counter()
        known = {} if known is None else known
        parts = [p for turn in turns for p in turn.parts if isinstance(p, MediaPart)]
        if any(id(part) not in known for part in parts):
            media_options = MediaOptions(
                chat.options.mm_processor_kwargs,
                chat.options.media_io_kwargs,
                chat.options.video_pruning_rate,
                salt,
                self._page_text,
            )
            prepared = await self._media.prepare(parts, media_options, limit)
            known.update(zip(map(id, parts), prepared, strict=True))
        prepared = [known[id(part)] for part in parts]
        media_seconds = perf_counter() - started
        items = [item for group in prepared for item in group if item.tiles]

        def build_fitting() -> BuiltPrompt:
            if any(item.wording for item in items):
                with suppress(RequestError):  # any other fault than its length comes again
                    if (built := build(True)).prompt.length + max(spare, 1) <= limit:
                        return built
            return build(False)

        def build(with_page_text: bool) -> BuiltPrompt:
            guard = self._encoder.guard
            filled = self._filled(turns, prepared, with_page_text)
            try:
                if template:
                    text = template.render(filled, guard(tools), **guard(options))
                elif render:
                    text = render(filled)
            except RequestError as error:
                raise RequestError(self._encoder.unguard(str(error)), param=error.param) from None
            return BuiltPrompt(
                self._tokenize(text, items, salt, limit),
                {data.key: data for item in items for data in item.data},
                tuple(item.layout.modality for item in items),
                template.thinking(text) if template and not chat.continues else Thinking.NEVER,
                media_seconds,
                " ".join(item.text for item in items if item.text),
            )

        work = characters + 32 * pieces + 4 * sum(map(_rows, items))
        work += sum(len(item.wording) for group in prepared for item in group)
        return await offload(work > _INLINE_CHARACTERS, build_fitting)

    async def with_hints(self, built: BuiltPrompt, prediction: str, limit: int) -> BuiltPrompt:
        """A hint is never refused. Its part beyond any answer is left out."""
        given = {"prediction": prediction, "page": built.page_text}
        texts = {s: text[: _HINT_CHARACTERS_PER_TOKEN * limit] for s, text in given.items() if text}

        def hint(source: str) -> Hint:
            ids = self._encoder.encode(texts[source], 2**31, add_special_tokens=False)
            tokens = np.array(ids[: 2 * limit], np.int32)
            return Hint(source, tokens[tokens < self._vocabulary.size])

        if not texts:
            return built
        is_long = sum(map(len, texts.values())) > _INLINE_CHARACTERS
        hints = await offload(is_long, lambda: tuple(map(hint, texts)))
        return replace(built, prompt=replace(built.prompt, hints=hints))

    def _filled(
        self, turns: list[Turn], prepared: list[list[PreparedMedia]], with_page_text: bool
    ) -> list[Turn]:
        """With their text and their documents' guarded, and a slot for each item of media."""
        groups, guard, filled = iter(prepared), self._encoder.guard, []
        for turn in turns:
            parts: list[str | Slot] = []
            for part in turn.parts:
                if isinstance(part, str):
                    parts.append(guard(part))
                    continue
                for item in next(groups):
                    if item.tiles:
                        parts.append(Slot(item.layout.modality))
                    if item.wording and (with_page_text or not item.tiles):
                        parts.append(guard(item.wording))
            filled.append(replace(turn, parts=parts, fields=guard(turn.fields)))
        return filled

    def _tokenize(self, text: str, items: list[PreparedMedia], salt: str, limit: int) -> Prompt:
        adapter = self._adapter
        if adapter and items:
            pieces = self._markers.split(text)
            if pieces[1::2] != [adapter.markers[item.layout.modality] for item in items]:
                raise _misplaced()
            pieces[1::2] = [adapter.expand(item.layout) for item in items]
            text = "".join(pieces)
        pruned = sum(item.dropped_rows for item in items)
        ids = self._encoder.encode(text, limit, add_special_tokens=False, spare=pruned)
        self._vocabulary.check(ids, "messages")
        token_ids = np.array(ids, np.int32)
        if not (adapter and items):
            return Prompt(token_ids, salt=salt)
        spans = _locate(token_ids, items, adapter)
        positions = adapter.positions(token_ids, [item.layout for item in items])
        return Prompt(token_ids, spans, positions, salt)


def _read(chat: Chat) -> tuple[list[Turn], list[dict[str, Any]], int]:
    turns = turns_of(chat.messages)
    tools = [
        {"type": "function", "function": {k: v for k, v in vars(each).items() if v is not None}}
        for each in chat.tools.offered
    ]
    # Templates leave old reasoning out, so it may be longer than the context.
    shown = [[turn.parts, turn.fields.get("tool_calls")] for turn in turns]
    return turns, tools, count_characters([shown, tools, chat.options.chat_template_kwargs])


def _template_options(chat: Chat, template: ChatTemplate) -> dict[str, Any]:
    options = dict(chat.options.chat_template_kwargs)
    if not isinstance(options.get("enable_thinking"), bool | None):  # "false" would turn it on
        param = "chat_template_kwargs.enable_thinking"
        raise RequestError(f"{param} must be true or false.", param=param)
    if options.get("enable_thinking") is False and not template.reasons:
        del options["enable_thinking"]  # asking this of a model that cannot think is no fault
    for name in options.keys() - template.variables:
        param = f"chat_template_kwargs.{name[:80]}"
        raise RequestError(f"{param} is not used by this model's chat template.", param=param)
    if chat.effort:
        options = template.effort_options(chat.effort) | options
    continues = chat.continues
    starts = chat.opens_answer
    if continues and starts:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true.",
            param="continue_final_message",
        )
    options["continue_final_message"] = continues
    options["add_generation_prompt"] = not continues if starts is None else starts
    return options


def _rows(item: PreparedMedia) -> int:
    return sum(tile.rows for tile in item.tiles)


def _misplaced() -> RequestError:
    return RequestError(
        "The model's chat template has no place for some of the media in these messages.",
        param="messages",
    )


def _locate(
    token_ids: np.ndarray, items: list[PreparedMedia], adapter: MediaAdapter
) -> tuple[MediaItem, ...]:
    """No text can be a placeholder, so the items take the placeholders in order."""
    places = np.flatnonzero(np.isin(token_ids, list(adapter.placeholder_ids.values())))
    ids = [adapter.placeholder_ids[item.layout.modality] for item in items]
    rows = [_rows(item) for item in items]
    if not np.array_equal(token_ids[places], np.repeat(ids, rows)):
        raise _misplaced()
    spans = []
    for item, id_, own in zip(
        items, ids, np.split(places, np.cumsum(rows[:-1], dtype=int)), strict=True
    ):
        first, last = int(own[0]), int(own[-1])
        spans.append(
            MediaItem(item.identifier, first, last - first + 1, id_, item.tiles, item.dropped_rows)
        )
    return tuple(spans)
