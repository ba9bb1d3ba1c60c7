"""Cuts a document into pieces for retrieval, each with its headings and its places."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dynamo_mm.media.documents.blocks import Block
from dynamo_mm.media.documents.markdown import to_markdown, without_margins

# Small embedders read 256 tokens, and this much prose with its headings is about 200.
CHUNK_CHARACTERS = 800
LEAST_CHUNK_CHARACTERS = 100
# From the best place for a cut to the worst. Each takes the longest start that ends so.
_CUTS = [re.compile(f"(?s).*{end}") for end in (r"\n", r"(?:[.!?;]\s|[。\uff01\uff1f])", r"\s")]
_HEADING = re.compile(r"(#{1,6}) +(.+)")


@dataclass
class _Chunk:
    headings: list[str]
    blocks: list[Block]
    size: int = 0


def to_chunks(pages: Iterable[Sequence[Block]], size: int) -> list[dict[str, Any]]:
    """No text has over `size` characters, unless one formula or one row of a table does."""
    chunks: list[_Chunk] = []
    outline: list[Block] = []
    for block in (
        each for page in pages for whole in without_margins(page) for each in _open(whole)
    ):
        if block.kind == "heading":
            above = [each for each in outline if each.level < block.level]
            # Only a heading that heads others is in their chunks, so any other keeps its own.
            if chunks and not chunks[-1].size and len(above) == len(outline):
                chunks.pop()
            outline = [*above, block]
            chunks.append(_Chunk([each.text for each in outline], [block]))
        elif block.text or block.rows:
            for piece in _pieces(block, size):
                length = len(to_markdown([piece])) + 2 + 4 * piece.level
                if not chunks or (chunks[-1].size and chunks[-1].size + length > size + 2):
                    chunks.append(_Chunk([each.text for each in outline], []))
                if not chunks[-1].size:
                    chunks[-1].blocks.clear()
                chunks[-1].blocks.append(piece)
                chunks[-1].size += length
    return list(map(_record, chunks))


def _record(chunk: _Chunk) -> dict[str, Any]:
    places = dict.fromkeys((each.page, each.box) for each in chunk.blocks)
    return {
        "text": to_markdown(chunk.blocks),
        "headings": chunk.headings,
        "pages": list(dict.fromkeys(page for page, _ in places)),
        "places": [
            {"page": page, "box": box and [round(n, 4) for n in box]} for page, box in places
        ],
    }


def _open(block: Block) -> Iterator[Block]:
    """A model's own Markdown has headings too. Links and emphasis would only take up room."""
    if block.kind != "markdown":
        is_text = block.kind in ("figure", "page_header", "page_footer")
        yield replace(block, markup="", kind="paragraph" if is_text else block.kind)
        return
    for text in re.split(r"\n\s*\n", block.text.strip()):
        if heading := _HEADING.fullmatch(text):
            yield replace(block, kind="heading", text=heading[2], level=len(heading[1]))
        else:
            yield replace(block, text=text)


def _pieces(block: Block, size: int) -> Iterator[Block]:
    if block.kind == "table":
        yield from _table_pieces(block, size)
        return
    text, start = block.text, 0
    while start < len(text):
        room = len(text) if block.kind == "formula" else size
        while True:
            end = _cut(text, start, room)
            piece = replace(block, text=text[start:end].rstrip())
            over = len(to_markdown([piece])) - size  # its markers and escapes count too
            if over <= 0 or block.kind == "formula" or room == 1:
                break
            room = max(1, room // 2, end - start - over)
        yield piece
        start = end
        if block.kind == "list_item":
            block = replace(block, kind="paragraph", level=0)


def _cut(text: str, start: int, room: int) -> int:
    if start + room >= len(text):
        return len(text)
    ends = (found.end() for cut in _CUTS if (found := cut.match(text, start, start + room)))
    return next((end for end in ends if end > start + room // 2), start + room)


def _table_pieces(table: Block, size: int) -> Iterator[Block]:
    """Each repeats the head."""
    head, *rows = table.rows
    empty = len(to_markdown([replace(table, rows=(head,))]))
    group: list[tuple[str, ...]] = []
    length = empty
    for row in rows:
        own = len(to_markdown([replace(table, rows=(head, row))])) - empty
        if group and length + own > size:
            yield replace(table, rows=(head, *group))
            group, length = [], empty
        group.append(row)
        length += own
    yield replace(table, rows=(head, *group))
