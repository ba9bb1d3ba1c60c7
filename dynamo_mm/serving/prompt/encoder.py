"""Tokenizing, such that a user's text cannot turn into a control token."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, normalizers

from dynamo_mm.errors import too_long

_SLICE_CHARACTERS = 32_768
_TOKENS_PER_CUT = 32  # far more than cutting a text in two can add to its count


class TextEncoder:
    """`guard` breaks each control token in a text with a sentinel, and `encode` deletes it.

    The tokenizer finds control tokens before it normalizes, so the guarded text gets the ids
    of ordinary text, and everything around it gets the ids that it would have had.
    """

    def __init__(self, tokenizer: Any, reserved: Iterable[str]) -> None:
        """Changes `tokenizer`, though not what it makes of text without the sentinel."""
        added = tokenizer.added_tokens_decoder.values()
        control = {*reserved, *(token.content for token in added if token.special)}
        self._pattern = _starts_of(control)
        # Digits pass unchanged through a template's filters, such as tojson and upper.
        self._sentinel = str(10**24 + secrets.randbelow(9 * 10**24))
        self._backend = backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        backend.add_tokens(
            [_matched_first(t) for t in added if t.normalized and t.content in control]
        )
        steps = [normalizers.Replace(self._sentinel, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def guard(self, value: Any) -> Any:
        """Guard every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{self._sentinel}", value)
        if isinstance(value, list):
            return [self.guard(item) for item in value]
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        return value

    def unguard(self, text: str) -> str:
        return text.replace(self._sentinel, "")

    def encode(
        self, text: str, limit: int, *, add_special_tokens: bool, spare: int = 0
    ) -> list[int]:
        """A text far over `limit + spare` tokens is refused for the cost of about that many."""
        if len(text) > max(_SLICE_CHARACTERS, 6 * limit + 16 * spare):
            count = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                piece = self.unguard(text[start : start + _SLICE_CHARACTERS])
                count += len(self._encode(piece, False)) - _TOKENS_PER_CUT
                if count > limit + spare:
                    raise too_long(f"over {count - spare}", limit)
        return self._encode(text, add_special_tokens).ids

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        # Unlike `encode`, the batch call releases the GIL and tracks no offsets.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]


def _matched_first(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        special=token.special,
        normalized=False,
    )


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match the first character of a token, or of a token's start that ends the text.

    A template may trim a text and put the next one right behind it, which could complete it.
    """
    trie: dict[str, Any] = {}
    for token in tokens:
        node = trie
        for character in token:
            node = node.setdefault(character, {})
        node[""] = {}

    def rest(node: dict[str, Any]) -> str:
        if "" in node:
            return ""
        branches = [re.escape(character) + rest(child) for character, child in node.items()]
        return "(?:" + "|".join([*branches, r"\s*+\Z"]) + ")"

    starts = [f"{re.escape(first)}(?={rest(child)})" for first, child in trie.items() if first]
    return re.compile("|".join(starts) or "(?!)")
