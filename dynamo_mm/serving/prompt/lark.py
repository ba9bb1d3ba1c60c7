"""The rules of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"
# Enough to indent. Without a bound, a model can write whitespace until its tokens run out.
_WHITESPACE = r" |\n[ \t]{0,24}"


class Rules(dict[str, str]):
    """Bodies by name. A name in capitals is a terminal, which the lexer matches in one piece."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        super().__init__()
        self.tag_ids = tag_ids
        self._tags = re.compile(f"({'|'.join(map(re.escape, tag_ids)) or '(?!)'})")

    def add(self, body: str, *, is_terminal: bool = False) -> str:
        name = f"{'T' if is_terminal else 'r'}{len(self)}"
        self[name] = body
        return name

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.tag_ids[piece]}]>" if piece in self.tag_ids else json.dumps(piece)
            for piece in self._tags.split(text)
            if piece
        )

    def text_through(self, tag: str, name: str) -> str:
        """Free text, as the terminal NAME, up to and including `tag`."""
        terminal = name.upper()
        if tag in self.tag_ids:
            # Spelling the tag out of other tokens would look the same to the reader of the text.
            self[terminal] = f"{ANY_TEXT} & {without(tag)}"
            return f"{terminal} {self.literal(tag)}"
        self[terminal] = ANY_TEXT
        self[f"{name}_and_tag[lazy]"] = f"{terminal} {json.dumps(tag)}"
        return f"{name}_and_tag"


def without(text: str) -> str:
    return f"~({ANY_TEXT} {json.dumps(text)} {ANY_TEXT})"


def json_expression(schema: dict[str, Any], *, lenient: bool) -> str:
    """A lenient schema may hold keywords that llguidance cannot enforce."""
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient}
    return "%json " + json.dumps({**schema, "x-guidance": options})
