"""Tests of a page's Markdown, in the format of olmOCR-bench."""

import re
import unicodedata
from typing import Literal

import numpy as np
from markdown_it import MarkdownIt
from pydantic import BaseModel, NonNegativeInt, model_validator

_PLAIN = str.maketrans(
    "\u2018\u2019\u201a“”„\u2013\u2014\u2011\u2012\u2212\xb5", "'''\"\"\"-----\u03bc"
)
_FORMULA = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\$(.+?)\$", re.S)
# What changes no symbol's place among the others.
_SPACING = re.compile(
    r"\\(?:left|right|[bB]igg?[lr]?|q?quad|limits|displaystyle|math(?:rm|bf|it)|text|boldsymbol"
    r"|operatorname)(?![a-zA-Z])|\\[,;:! ]|[\s~&]"
)
_NEEDED = {"present": ["text"], "absent": ["text"], "order": ["before", "after"]}
_NEEDED |= {"table": ["cell"], "math": ["math"], "baseline": []}


class PageTest(BaseModel):
    pdf: str
    type: Literal["present", "absent", "order", "table", "math", "baseline"]
    max_diffs: NonNegativeInt = 0
    text: str | None = None
    case_sensitive: bool = True
    first_n: int | None = None
    last_n: int | None = None
    before: str | None = None
    after: str | None = None
    cell: str | None = None
    up: str | None = None
    down: str | None = None
    left: str | None = None
    right: str | None = None
    top_heading: str | None = None
    left_heading: str | None = None
    math: str | None = None
    max_length: int | None = None
    max_repeats: int = 30

    @model_validator(mode="after")
    def _is_complete(self) -> "PageTest":
        if missing := [name for name in _NEEDED[self.type] if not getattr(self, name)]:
            raise ValueError(f"a test of the type {self.type} needs {missing[0]}")
        return self

    def passes(self, markdown: str) -> bool:
        # A page's mark and a figure's address are none of its text.
        markdown = re.sub(r"<!--.*?-->|!\[(.*?)\]\(.*?\)", r"\1", markdown).strip()
        text = _normal(markdown)
        if self.type == "table":
            return any(map(self._is_in, _tables(markdown)))
        if self.type == "math":
            wanted = _symbols(self.math or "")
            return any(wanted in _symbols("".join(each)) for each in _FORMULA.findall(markdown))
        if self.type == "order":
            first, last = (self._ends(each or "", text) for each in (self.before, self.after))
            return bool(
                first
                and last
                and first[0] - len(self.before or "") < last[-1] - len(self.after or "")
            )
        if self.type == "baseline":
            length = sum(map(str.isalnum, text))
            loop = re.search(rf"(.{{1,5}})\1{{{self.max_repeats},}}$", text[-1000:])
            return (
                bool(length and not loop) if self.max_length is None else length <= self.max_length
            )
        if self.first_n or self.last_n:
            text = text[: self.first_n or 0] + (text[-self.last_n :] if self.last_n else "")
        return bool(self._ends(self.text or "", text)) == (self.type == "present")

    def _ends(self, wanted: str, text: str, is_whole: bool = False) -> list[int]:
        """Where in the text something ends that is within `max_diffs` edits of what is wanted."""
        wanted = _normal(wanted)
        if not self.case_sensitive:
            wanted, text = wanted.lower(), text.lower()
        codes, places = np.array([*map(ord, text)]), np.arange(len(text) + 1)
        edits = places * is_whole
        for letter in wanted:
            steps = np.minimum(edits[:-1] + (codes != ord(letter)), edits[1:] + 1)
            edits = np.minimum.accumulate(np.r_[edits[0] + 1, steps] - places) + places
        return np.flatnonzero(edits <= self.max_diffs).tolist()

    def _is_in(self, rows: list[list[str]]) -> bool:
        def fits(wanted: str | None, cells: list[str]) -> bool:
            return not wanted or any(len(e) in self._ends(wanted, e, True) for e in cells)

        def holds(y: int, x: int) -> bool:
            row, column = rows[y], [each[x] for each in rows]
            # As in the benchmark, a cell at an edge passes for the neighbour that it lacks.
            beside = [column[:y][-1:], column[y + 1 : y + 2], row[:x][-1:], row[x + 1 : x + 2]]
            wanted = self.up, self.down, self.left, self.right
            return (
                fits(self.cell, row[x : x + 1])
                and all(fits(*pair) for pair in zip(wanted, beside, strict=True) if pair[1])
                and fits(self.top_heading, column[:1] if column[0] else column[:y])
                and fits(self.left_heading, row[:1] if row[0] else row[:x])
            )

        return any(holds(y, x) for y, row in enumerate(rows) for x in range(len(row)))


def _normal(text: str) -> str:
    text = re.sub(r"\s+", " ", re.sub(r"<br/?>", " ", text))
    for emphasis in (r"\*\*(.*?)\*\*", r"__(.*?)__", r"</?[bi]>()", r"\*(.*?)\*", r"_(.*?)_"):
        text = re.sub(emphasis, r"\1", text)
    return unicodedata.normalize("NFC", text).translate(_PLAIN)


def _tables(markdown: str) -> list[list[list[str]]]:
    tables: list[list[list[str]]] = []
    tokens = MarkdownIt().enable("table").parse(markdown)
    for number, token in enumerate(tokens):
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append([])
        elif token.type in ("th_open", "td_open"):
            tables[-1][-1].append(_normal(tokens[number + 1].content))
    return tables


def _symbols(latex: str) -> str:
    """The same for the usual ways to write one formula. The benchmark itself draws both."""
    latex = re.sub(
        r"\\[dt]frac", r"\\frac", _SPACING.sub("", re.sub(r"\\([lg]e)q?\b", r"\\\1q", latex))
    )
    count = 1
    while count:
        latex, count = re.subn(r"(?<!\\)\{(\\[a-zA-Z]+|[^{}]?)\}", r"\1", latex)
    return re.sub(r"(\^(?:\{[^{}]*\}|[^\\{]))(_(?:\{[^{}]*\}|[^\\{]))", r"\2\1", latex)
