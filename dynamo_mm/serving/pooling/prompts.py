"""The prompt of one input, or of a query and a document, as its checkpoint was trained on it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from dynamo_mm.errors import CONTEXT_LENGTH_IS, RequestError, StartupError
from dynamo_mm.protocol.request import Pool, Prompt
from dynamo_mm.serving.ask import Chat, Parts, Utterance
from dynamo_mm.serving.options import PromptOptions
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.prompt.builder import BuiltPrompt, PromptBuilder
from dynamo_mm.serving.prompt.conversation import Slot, Turn

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

# Ids, positions, and how many tokens pooling skips. Thousands wait at once, and the collector,
# which holds the loop, passes over plain tuples of such values.
Tokenized = tuple[np.ndarray, np.ndarray | None, int]

_PAIR_ROLES = ("query", "document")
_PROBES = ("1029384756", "5647382910")
# Far more than a token has. Only a text's start is tokenized, unless that is mostly spaces.
_CHARACTERS_PER_TOKEN = 32
_CUTS = 4  # cutting a text changes the tokens beside the cut, so once may not be enough


@dataclass(frozen=True)
class Wording:
    """What a request says about all of its inputs."""

    options: PromptOptions
    prompt: str
    salt: str
    limit: int
    truncates: bool
    side: str  # left or right, from which it does
    special_tokens: bool | None = None
    template_options: tuple[tuple[str, bool], ...] = ()


class PoolingPrompts:
    """Its methods raise `RequestError`. Any thread may call `plain`."""

    def __init__(
        self, model: "Model", tokenizer: Any, vocabulary: Vocabulary, builder: PromptBuilder
    ) -> None:
        assert model.pooling is not None
        self._settings = settings = model.pooling
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        self._vocabulary, self._builder = vocabulary, builder
        self._is_encoder = not model.shape.caches
        self._is_dual = self._is_encoder and bool(model.modalities)
        self._padded_to = model.shape.max_positions * model.pads_texts
        self._lowers = settings.lower_case or model.pads_texts
        limits = settings.max_tokens or tokenizer.model_max_length, model.shape.max_positions
        self.max_tokens = int(min(limits))
        marks = self._backend.encode("a").special_tokens_mask
        self._closing = self._backend.encode("a").ids[len(marks) - marks[::-1].index(0) :]
        # A processor adds these behind its chat template, and a bare tokenizer does not.
        self._closes_templates = bool(model.modalities)
        is_rerank = settings.task == "rerank"
        carries_pairs = is_rerank and self._carries_pairs()
        self._templated = carries_pairs if is_rerank else settings.templated
        if is_rerank and settings.templated and not carries_pairs:
            raise StartupError(
                "to rerank, this model needs a chat template that writes messages of the roles "
                "query and document: give one with --chat-template"
            )

    def is_plain(self, inputs: Sequence[Parts | list[int]]) -> bool:
        if _are_ids(inputs[0]):
            return True
        return not self._templated and all(_text_of(each) is not None for each in inputs)

    def plain(self, inputs: Sequence[Parts | list[int]], wording: Wording) -> Tokenized:
        """One text or list of ids, or a pair of texts."""
        if _are_ids(ids := inputs[0]):
            if max(ids) >= self._vocabulary.size:
                raise RequestError(
                    f"It has the token id {max(ids)}, but the vocabulary has "
                    f"{self._vocabulary.size} tokens. LangChain sends OpenAI's ids, unless "
                    "check_embedding_ctx_length=False."
                )
            ids = _kept(ids, wording.limit, wording.side) if wording.truncates else ids
            return self._finish(ids, [0] * len(ids), 0, wording)
        texts = [_text_of(each) or "" for each in inputs]
        texts[0] = wording.prompt + texts[0]
        if len(texts) == 2 or self._is_dual:  # a lone text is raw, as a completion's prompt is
            texts = self._builder.guard(texts)
        adds = wording.special_tokens is not False
        room = wording.limit - adds * self._backend.num_special_tokens_to_add(len(texts) == 2)
        encodings = [self._encode(text, wording) for text in texts]
        if wording.truncates:
            for encoding, length in zip(
                encodings, _shares([*map(len, encodings)], room), strict=True
            ):
                encoding.truncate(length, direction=wording.side)
        whole = self._backend.post_process(*encodings, add_special_tokens=adds)
        skipped = 0
        if wording.prompt and self._settings.skips_prompt:
            skipped = len(self._backend.encode(wording.prompt)) - len(self._closing)
        return self._finish(whole.ids, whole.type_ids, skipped, wording)

    def built(self, tokenized: Tokenized, wording: Wording) -> BuiltPrompt:
        ids, positions, skipped = tokenized
        prompt = Prompt(ids, (), positions, wording.salt)
        pool = self._pool(prompt, skipped, replace(wording, limit=len(ids)))
        return BuiltPrompt(prompt, inspection=pool)

    async def of(self, inputs: Sequence[Parts], wording: Wording) -> BuiltPrompt:
        """For those that are not plain."""
        roles = _PAIR_ROLES if len(inputs) == 2 else ("user",)
        if len(inputs) == 2 and not self._templated:
            raise RequestError("This model reranks only texts.")
        messages = list(map(Utterance, roles, inputs))
        if wording.prompt and not self._is_encoder:
            messages.insert(0, Utterance("system", wording.prompt))
        return await self.of_messages(messages, wording)

    async def of_messages(self, messages: Sequence[Utterance], wording: Wording) -> BuiltPrompt:
        if self._is_encoder:
            texts = [_text_of(message.content) for message in messages]
            if None not in texts:
                text = "\n".join(map(str, texts))
                return self.built(await asyncio.to_thread(self.plain, [text], wording), wording)
        closes = (
            self._closes_templates if wording.special_tokens is None else wording.special_tokens
        )
        closing = self._closing if closes and not self._is_dual else []
        excess = 0
        for _ in range(_CUTS):
            built = await self._chat(messages, wording, excess)
            over = built.prompt.length + len(closing) - wording.limit
            if over <= 0 or not wording.truncates:
                break
            excess += over
        ids, positions = np.append(built.prompt.token_ids, closing), built.prompt.positions
        if self._is_dual:
            positions = np.zeros((2, 1), np.int32)
        elif positions is not None:
            later = positions[:, -1].max() + 1 + np.arange(len(closing), dtype=np.int32)
            positions = np.hstack([positions, np.tile(later, (len(positions), 1))])
        prompt = replace(built.prompt, token_ids=ids.astype(np.int32), positions=positions)
        return replace(built, prompt=prompt, inspection=self._pool(prompt, 0, wording))

    def _cut(self, text: str, tokens: int, side: str) -> str:
        """To at most so many tokens."""
        part = _kept(text, _CHARACTERS_PER_TOKEN * (tokens + 1), side)
        offsets = self._backend.encode(part, add_special_tokens=False).offsets
        if len(offsets) <= tokens:
            return text
        return part[offsets[-tokens - 1][1] :] if side == "left" else part[: offsets[tokens][0]]

    def cut_parts(self, content: Parts, tokens: int, side: str) -> Parts:
        if isinstance(content, str):
            return self._cut(content, tokens, side)
        return [self._cut(p, tokens, side) if isinstance(p, str) else p for p in content]

    async def _chat(
        self, messages: Sequence[Utterance], wording: Wording, excess: int
    ) -> BuiltPrompt:
        """Truncating takes `excess` tokens off the longest text, so the template stays whole."""

        def render(turns: list[Turn]) -> str:
            if self._is_dual:
                return self._lone_picture(turns)
            if excess:
                turn, at = max(
                    ((t, i) for t in turns for i, p in enumerate(t.parts) if isinstance(p, str)),
                    key=lambda place: len(place[0].parts[place[1]]),
                    default=(None, 0),
                )
                if turn:
                    length = len(self._encode(turn.parts[at], wording))
                    turn.parts[at] = self._cut(
                        turn.parts[at], max(0, length - excess), wording.side
                    )
            return self._render(turns, options)

        options = {
            **dict(wording.template_options),
            **self._builder.guard(wording.options.chat_template_kwargs),
        }
        if wording.truncates:
            messages = await asyncio.to_thread(
                lambda: [
                    replace(m, content=self.cut_parts(m.content, wording.limit, wording.side))
                    for m in messages
                ]
            )
        # Media must fit by itself, and a truncated text may still be a few times too long.
        room = max(wording.limit, 2) * (1 + len(messages) * wording.truncates)
        return await self._builder.chat(Chat(messages, wording.options), wording.salt, room, render)

    def _lone_picture(self, turns: list[Turn]) -> str:
        parts = [part for turn in turns for part in turn.parts if part != ""]
        if len(parts) != 1:
            raise RequestError("This model embeds a text, or one picture or page, but not several.")
        return self._tokenizer.eos_token

    def _render(self, turns: list[Turn], options: dict[str, Any]) -> str:
        def content(turn: Turn) -> Any:
            if self._settings.flat_messages and not any(isinstance(p, Slot) for p in turn.parts):
                return "\n".join(turn.parts)
            return [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality}
                for part in turn.parts
            ]

        messages = [{"role": turn.role, "content": content(turn)} for turn in turns]
        options = {**self._settings.template_options, **options, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template is a program, and the messages are its input
            reason = str(error).partition("\n")[0][:300]
            raise RequestError(f"The model's chat template refused this: {reason}") from None

    def _carries_pairs(self) -> bool:
        """An ordinary template writes any role, so it must also name one of these."""
        turns = [Turn(role, [text]) for role, text in zip(_PAIR_ROLES, _PROBES, strict=True)]
        try:
            return all(text in self._render(turns, {}) for text in _PROBES) and "query" in str(
                self._tokenizer.chat_template
            )
        except RequestError:
            return False

    def _encode(self, text: str, wording: Wording) -> Any:
        start = _kept(text, _CHARACTERS_PER_TOKEN * wording.limit, wording.side)
        for part in dict.fromkeys((start, text)):
            part = part.lower() if self._lowers else part
            (encoding,) = self._backend.encode_batch_fast([part], add_special_tokens=False)
            if len(encoding) > 2 * wording.limit:
                break
        return encoding

    def _finish(
        self, ids: list[int], segments: list[int], skipped: int, wording: Wording
    ) -> Tokenized:
        _check_length(len(ids), wording)
        padding = max(0, self._padded_to - len(ids))
        ids = [*ids, *[self._tokenizer.pad_token_id] * padding]
        self._vocabulary.check(ids, "input")
        positions = None
        if self._is_encoder:
            positions = np.array([range(len(ids)), [*segments, *[0] * padding]], np.int32)
        return np.array(ids, np.int32), positions, skipped

    def _pool(self, prompt: Prompt, skipped: int, wording: Wording) -> Pool:
        _check_length(length := prompt.length, wording)
        first, method = min(skipped, length - 1), self._settings.method
        start = length - 1 if method == "lasttoken" else first
        return Pool(start, start + 1 if method == "cls" else length)


def _kept(whole: Any, length: int, side: str) -> Any:
    return whole[-length:] if side == "left" else whole[:length]


def _are_ids(given: Parts | list[int]) -> TypeGuard[list[int]]:
    return bool(given) and isinstance(given[0], int)


def _text_of(given: Parts | list[int]) -> str | None:
    """None if it holds media."""
    if isinstance(given, str):
        return given
    texts = [part for part in given if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(given) else None


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer of two is cut first."""
    room = max(room, 0)
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [shorter, longer] if lengths[0] <= lengths[1] else [longer, shorter]


def _check_length(length: int, wording: Wording) -> None:
    if not length:
        raise RequestError("It is empty.")
    if length > wording.limit:
        advice = "" if wording.truncates else " Shorten it, or set truncate to true."
        count = f"over {2 * wording.limit}" if length > 2 * wording.limit else length
        raise RequestError(
            f"{CONTEXT_LENGTH_IS} {wording.limit} tokens, but it has {count}.{advice}"
        )
