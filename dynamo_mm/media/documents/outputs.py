"""A converted document in each format, for files and for HTTP alike."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

from dynamo_mm.media.documents import markdown
from dynamo_mm.media.documents.blocks import Block, ReadPage

Format = Literal["markdown", "json", "chunks"]
Pages = Mapping[int, ReadPage]  # by number, in the order that was asked for

_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8": "jpg", b"GIF8": "gif", b"RIFF": "webp"}
_OPTIONAL = ("level", "marker", "rows", "language")


def block_record(block: Block) -> dict[str, Any]:
    box = block.box and [round(side, 4) for side in block.box]
    record = {"kind": block.kind, "page": block.page, "box": box, "read_by": block.read_by}
    extras = {name: value for name in _OPTIONAL if (value := getattr(block, name))}
    return record | {"text": block.text} | extras


def recorded_block(record: Mapping[str, Any]) -> Block:
    box, rows = record["box"], tuple(map(tuple, record.get("rows", ())))
    return Block(**{**record, "box": box and tuple(box), "rows": rows})


@dataclass(frozen=True)
class Rendering:
    folder: str  # of the figures, from where the output is

    def figures(self, pages: Iterable[ReadPage]) -> dict[str, bytes]:
        """By their paths. A name changes with the picture, so no file has to be replaced."""
        blocks = (block for page in pages for block in page.blocks)
        return {path: block.image for block in blocks if (path := self._path(block))}

    def markdown(self, pages: Pages) -> str:
        pieces = []
        for number, (blocks, fault, note) in pages.items():
            pieces.append(f"<!-- page {number} -->")
            if note:
                pieces.append(f"<!-- from its text layer: {_line(note).replace('--', '- -')} -->")
            pieces.append(markdown.to_markdown(blocks, lambda block: quote(self._path(block))))
            if fault:
                pieces.append(f"> **Page {number} failed.** {markdown.inline(fault)}")
        return "".join(f"{piece}\n\n" for piece in pieces if piece)

    def blocks(self, pages: Pages) -> list[dict[str, Any]]:
        return [
            block_record(block) | ({"image": path} if (path := self._path(block)) else {})
            for page in pages.values()
            for block in page.blocks
        ]

    def _path(self, block: Block) -> str:
        kinds = (kind for start, kind in _SIGNATURES.items() if block.image.startswith(start))
        kind = next(kinds, None)
        digest = hashlib.sha256(block.image).hexdigest()[:12]
        return f"{self.folder}/page-{block.page}-{digest}.{kind}" if kind else ""


def page_records(pages: Pages) -> list[dict[str, Any]]:
    return [
        {"page": number, "error": page.fault and _line(page.fault), "fallback": page.note}
        for number, page in pages.items()
    ]


def _line(text: str) -> str:
    return " ".join(text.split())
