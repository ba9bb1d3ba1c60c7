"""From DocTags to blocks.

DocTags escape nothing, so a page's own `<` or `<text>` looks like markup. Only its place tells
them apart: an element starts with its box, and all up to its last closing tag is its text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dynamo_mm.media.documents import markdown
from dynamo_mm.media.documents.blocks import Block, Box, Kind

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
_KINDS: dict[str, Kind] = {
    "caption": "caption",
    "footnote": "footnote",
    "page_header": "page_header",
    "page_footer": "page_footer",
    "formula": "formula",
}
_PLACES = 500  # along each side of the picture


@dataclass
class _List:
    is_ordered: bool
    number: int | None = None  # of its last item

    def item(self, text: str) -> tuple[str, str]:
        """The page's own bullet or number becomes the marker."""
        if bullet := _BULLET.match(text):
            return "-", text[bullet.end() :]
        if own := _NUMBER.match(text):
            # A viewer counts on from the first, so a number out of turn stays in the text.
            if self.number in (None, int(own[1]) - 1):
                self.number = int(own[1])
                return own[1] + own[2], text[own.end() :]
        elif self.is_ordered and not _LABEL.match(text):
            self.number = (self.number or 0) + 1
            return f"{self.number}.", text
        return "-", text


def to_blocks(tags: str, page: int) -> list[Block]:
    """Their boxes are within the picture. Raises `ValueError` for what is not DocTags."""
    if tags.strip() and not re.search(rf"<(?:{_TEXTS}|{_GROUPS})>", tags):
        raise ValueError("it has no tags")
    blocks: list[Block] = []
    lists: list[_List] = []
    figure, line = None, None  # places among the blocks
    outer = None  # the box of the group that is open
    for name, box, text in _elements(tags):
        outer = box if re.fullmatch(f"/?(?:{_GROUPS})", name) else outer
        block = Block("paragraph", page, box or outer, "model", " ".join(text.split()))
        if name in _LISTS:
            lists.append(_List(name == "ordered_list"))
        elif name[1:] in _LISTS:
            lists = lists[:-1]
        elif name in _FIGURES:
            figure = len(blocks)
            blocks += [replace(block, kind="figure")] * (name != "otsl")
        elif name[1:] in _FIGURES:
            figure = None
        elif name in ("inline", "/inline"):
            line = len(blocks) if name == "inline" else None
        elif not text.strip():
            continue
        elif line is not None:
            blocks[line:] = [_continued(blocks[line:], name, replace(block, box=outer or box))]
        elif name == "list_item":
            marker, text = (lists[-1] if lists else _List(False)).item(block.text)
            level = max(len(lists) - 1, 0)
            blocks.append(
                replace(block, kind="list_item", text=text.strip(), marker=marker, level=level)
            )
        else:
            is_above = name == "caption" and figure is not None
            blocks.insert(figure or 0 if is_above else len(blocks), _of_kind(name, block, text))
    return blocks


def _elements(tags: str) -> Iterator[tuple[str, Box | None, str]]:
    """Each tag's name, box and text. A table's cells come as one, named `cells`."""
    at = 0
    while tag := _TAG.search(tags, at):
        yield "text", None, tags[at : tag.start()]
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
        yield name, _box(tag[2] or ""), tags[start:at]
    yield "text", None, tags[at:]


def _find(pattern: re.Pattern[str], tags: str, start: int) -> int:
    return next(pattern.finditer(tags, start)).start()


def _box(places: str) -> Box | None:
    sides = [min(int(each[:4]) / _PLACES, 1) for each in re.findall(r"\d+", places)]
    if len(sides) != 4:
        return None
    (left, right), (top, bottom) = sorted(sides[::2]), sorted(sides[1::2])
    return left, top, right, bottom


def _continued(start: list[Block], name: str, part: Block) -> Block:
    """A line with one more of its parts."""
    text, markup = part.text, markdown.inline(part.text)
    if name == "code":
        text = _LANGUAGE.sub("", text)
        markup = markdown.code_span(text)
    elif name == "formula":
        text, markup = f"${text}$", markdown.formula(text)[1:-1]
    for each in start:
        text, markup = f"{each.text} {text}", f"{each.markup} {markup}"
    return replace(part, text=text, markup=markup)


def _of_kind(name: str, block: Block, text: str) -> Block:
    if name == "cells":
        rows = tuple(tuple(" ".join(cell.split()) for cell in row) for row in _rows(text))
        return replace(block, kind="table", text="", rows=rows)
    if name == "code":
        named = _LANGUAGE.match(text)
        language = named[1].lower().replace("unknown", "") if named else ""
        text = _LANGUAGE.sub("", text).strip("\n").rstrip()
        return replace(block, kind="code", text=text, language=language)
    if name == "title" or name.startswith("section_header"):
        return replace(block, kind="heading", level=1 if name == "title" else int(name[-1]) + 1)
    if name.startswith("checkbox"):
        return replace(block, kind="list_item", marker="- [ ]" if "unselected" in name else "- [x]")
    if name.startswith(("key", "value")):
        return replace(block, text=re.sub(r"<link_\d+>", "", block.text))
    return replace(block, kind=_KINDS.get(name, "paragraph"))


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
