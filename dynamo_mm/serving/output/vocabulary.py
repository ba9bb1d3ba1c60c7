"""What each token id stands for."""

from collections.abc import Iterable
from typing import Any

import llguidance.hf
import numpy as np

from dynamo_mm.errors import RequestError
from dynamo_mm.models.token_bytes import token_bytes
from dynamo_mm.serving.output.markup import TAGS

_LATER_BYTES = bytes(range(0x80, 0xC0))  # of a character in UTF-8


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        """`size` is the model's, which may be larger than the tokenizer's."""
        self.size = size
        count = max(size, len(tokenizer))
        # Slices only speed up masks, which workers compute.
        self.grammar_tokenizer = llguidance.hf.from_tokenizer(tokenizer, n_vocab=count, slices=[])
        added = tokenizer.added_tokens_decoder
        self.bytes = token_bytes(tokenizer, self.grammar_tokenizer.decode_bytes)
        self.bytes += [b""] * (count - len(tokenizer))
        # None marks a token that holds part of a character.
        self.texts = [_whole_text(data) for data in self.bytes]
        self.texts_without_special = self.texts.copy()
        for token_id, token in added.items():
            if token.special and token.content not in TAGS:
                self.texts_without_special[token_id] = ""
        self.tag_ids = {token.content: id_ for id_, token in added.items() if token.content in TAGS}
        self.longest_token = max(map(len, self.bytes))
        # How many begin in each token.
        self.characters = np.array([len(each.translate(None, _LATER_BYTES)) for each in self.bytes])

    def check(self, token_ids: Iterable[int], param: str) -> None:
        if (largest := max(token_ids, default=0)) >= self.size:
            raise RequestError(
                f"{param} has the token id {largest}, but the vocabulary has {self.size} tokens.",
                param=param,
            )

    def decode(self, token_ids: Iterable[int]) -> str:
        data = bytearray()
        for token in token_ids:  # `join` would keep the interpreter's lock for a million of them
            data += self.bytes[token]
        return data.decode(errors="replace")

    def offsets(self, token_ids: np.ndarray, text: str) -> np.ndarray:
        """Where each token starts in the text. A tokenizer may have put more before it."""
        counts = self.characters[token_ids]
        added = max(0, counts.sum() - len(text))
        return (counts.cumsum() - counts - added).clip(min=0)

    def name(self, token_id: int) -> str:
        """A token's text or, in OpenAI's notation, its bytes where they are no whole character."""
        text = self.texts[token_id]
        if text is None:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes[token_id])
        return text


class InputVocabulary(Vocabulary):
    """For a model that writes nothing, whose tokens need not be strings of bytes."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.size = size
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        self._backend = tokenizer.backend_tokenizer

    def decode(self, token_ids: Iterable[int]) -> str:
        # Unlike `decode`, this lets go of the interpreter's lock.
        return self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]

    def name(self, token_id: int) -> str:
        return self._backend.id_to_token(token_id) or ""


def _whole_text(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None
