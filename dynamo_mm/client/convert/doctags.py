"""From DocTags to Markdown.

DocTags escape nothing, so a page's own `<` or `<text>` looks like markup. Only its place tells
them apart: an element starts with its box, and all up to its last closing tag is its text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from dynamo_mm.client.convert import markdown

_TEXTS = (
    r"text|paragraph|title|section_header_level_\d|list_item|caption|footnote|formula|code|smiles"
    r"|page_header|page_footer|reference|handwritten_text|checkbox_(?:un)?selected|(?:key|value)_\d+"
)
_LISTS, _FIGURES = ("ordered_list", "unordered_list"), ("otsl", "picture", "chart")
_GROUPS = "|".join((*_LISTS, *_FIGURES, "doctag|inline|form|key_value_region|document_index"))
_CELL = r"<(fcel|ecel|lcel|ucel|xcel|ched|rhed|srow)>"
_TAG = re.compile(r"<(/?[\w|]+)>((?:<loc_\d+>)*)|</?\w*\Z")
_BOXED = rf"<(?:{_TEXTS}|{_GROUPS})><loc_\d|\Z"
_NEXT_ELEMENT = re.compile(_BOXED)
_TABLE_END = re.compile(
    rf"</(?:otsl|chart|document_index)>|(?<=<nl>)<(?:caption|footnote)>|{_BOXED}"
)
_LAST_TAGS = re.compile(rf"(?:</?(?:{_TEXTS}|{_GROUPS})>\s*){{0,8}}(?:</?\w*)?\Z")
_BULLET = re.compile(
    r"(?:\s*[·•●○◦▪▫■◆◇❖‣▸►▶➢➤・\u2043\u2219\uf020-\uf0ff])+|\s*[-*\u2013\u2014](?=\s)"
)
_LANGUAGE = re.compile(r"^<_([\w+#. -]+?)_>")
_NUMBER = re.compile(r"\s*(\d{1,9})([.)])\s+")
_LABEL = re.compile(r"\s*(?:\(?\w{1,4}\)|\[\w+\]|\w\.|[ivx]+\.|\d+(?:\.\d+)+\.?)\s")


@dataclass
class _List:
    is_ordered: bool
    indent: int
    inner_indent: int = 0
    number: int | None = None  # of its last item

    def item(self, text: str) -> str:
        """The page's own bullet or number becomes the marker."""
        marker = "- "
        if bullet := _BULLET.match(text):
            text = text[bullet.end() :]
        elif own := _NUMBER.match(text):
            # A viewer counts on from the first, so a number out of turn stays in the text.
            if self.number in (None, int(own[1]) - 1):
                self.number, marker, text = int(own[1]), f"{own[1]}{own[2]} ", text[own.end() :]
        elif self.is_ordered and not _LABEL.match(text):
            self.number = (self.number or 0) + 1
            marker = f"{self.number}. "
        self.inner_indent = self.indent + len(marker)
        return " " * self.indent + marker + markdown.paragraph(text)


def to_markdown(tags: str) -> str:
    """Raises `ValueError` for what is not DocTags."""
    if tags.strip() and not re.search(rf"<(?:{_TEXTS}|{_GROUPS})>", tags):
        raise ValueError("it has no tags")
    blocks: list[str] = []
    margins: list[str] = []
    lists: list[_List] = []
    figure, last_item, line = None, None, None  # places among the blocks
    for name, text in _elements(tags):
        if name in _LISTS:
            lists.append(_List(name == "ordered_list", lists[-1].inner_indent if lists else 0))
        elif name[1:] in _LISTS:
            lists, last_item = lists[:-1], last_item if lists[1:] else None
        elif name in _FIGURES:
            figure = len(blocks)
            blocks += ["<!-- image -->"] * (name != "otsl")
        elif name[1:] in _FIGURES:
            figure = None
        elif name in ("inline", "/inline"):
            line = len(blocks) if name == "inline" else None
        elif not text.strip():
            continue
        elif name in ("page_header", "page_footer"):
            margins += [markdown.paragraph(text)] * any(map(str.isalpha, text))
        elif line is not None:
            blocks[line:] = [" ".join([*blocks[line:], _run(name, text)])]
        elif name == "list_item":
            item = (lists[-1] if lists else _List(False, 0)).item(text)
            blocks.append(f"{blocks.pop()}\n{item}" if last_item == len(blocks) else item)
            last_item = len(blocks)
        else:
            is_above = name == "caption" and figure is not None
            blocks.insert(figure or 0 if is_above else len(blocks), _block(name, text))
    # The model often takes a page's only line for a running header.
    return "\n\n".join(blocks or margins)


def _elements(tags: str) -> Iterator[tuple[str, str]]:
    """Each tag's name, and its text if it has any. A table's cells come as one, named `cells`."""
    at = 0
    while tag := _TAG.search(tags, at):
        yield "text", tags[at : tag.start()]
        name, start = tag[1] or "", tag.end()
        at = start
        if re.fullmatch(_CELL, f"<{name}>"):
            name, start, at = "cells", tag.start(), _find(_TABLE_END, tags, at)
        elif re.fullmatch(_TEXTS, name):
            limit = _find(_NEXT_ELEMENT, tags, at)
            # Only code has several lines. An item may end a list that lies in another item.
            end = re.compile(rf"</{name}>(?=\n|</\w+_list>)").search(tags, start, limit)
            limit = end.end() if end and name != "code" else limit
            at = (tags.rfind if tag[2] else tags.find)(f"</{name}>", start, limit)
            if at < 0:
                at = _find(_LAST_TAGS, tags[:limit], start)
        yield name, tags[start:at]
    yield "text", tags[at:]


def _find(pattern: re.Pattern[str], tags: str, start: int) -> int:
    return next(pattern.finditer(tags, start)).start()


def _run(name: str, text: str) -> str:
    """A part of a line."""
    if name == "code":
        return markdown.code_span(_LANGUAGE.sub("", text))
    return markdown.formula(text)[1:-1] if name == "formula" else markdown.paragraph(text)


def _block(name: str, text: str) -> str:
    if name == "cells":
        return markdown.table(_rows(text))
    if name == "formula":
        return markdown.formula(text)
    if name == "code":
        named = _LANGUAGE.match(text)
        language = named[1].lower().replace("unknown", "") if named else ""
        return markdown.code(_LANGUAGE.sub("", text).strip("\n").rstrip(), language)
    if name == "title" or name.startswith("section_header"):
        return markdown.heading(text, 1 if name == "title" else int(name[-1]) + 1)
    if name.startswith("checkbox"):
        return f"- [{' ' if 'unselected' in name else 'x'}] {markdown.inline(text)}"
    is_field = name.startswith(("key", "value"))
    return markdown.paragraph(re.sub(r"<link_\d+>", "", text) if is_field else text)


def _rows(cells: str) -> list[list[str]]:
    """Markdown has no spans, so a cell that spans others is repeated in them."""
    rows: list[list[str]] = []
    for line in re.split(rf"<nl>\s*(?=<(?:{_CELL[2:-2]})>|\Z)", cells):
        above, row = rows[-1] if rows else [], list[str]()
        pieces = re.split(_CELL, line)
        for kind, text in zip(pieces[1::2], pieces[2::2], strict=True):
            spanned = row[-1:] if kind == "lcel" else above[len(row) :][:1]
            is_spanned = kind in ("lcel", "ucel", "xcel") and spanned and not text.strip()
            row.append(spanned[0] if is_spanned else re.sub(r"^(?:<loc_\d+>){4}", "", text))
        rows += [row] * bool(row)
    return rows
