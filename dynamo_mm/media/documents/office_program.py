"""Reads the Office file, book or web page on its standard input, as a program run for each one.

A process of its own gives the parser a deadline and a limit on memory. It opens no other file and
follows no link. It prints JSON: the pictures in base64, and each page's blocks.

    office_program SECONDS
"""

import base64
import codecs
import io
import json
import mmap
import re
import resource
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any
from urllib.parse import quote
from xml.parsers import expat

import anydoc

from dynamo_mm.media.documents import markdown
from dynamo_mm.media.documents.pdfium_program import MEMORY_BYTES, REFUSED

_MOST_UNPACKED_BYTES = 2 << 30
_MOST_TEXT_BYTES = 128 << 20
_PICTURE = re.compile(r"image/(?:png|jpeg|gif|webp)")  # that any viewer shows, and cannot run
_SLIDE = re.compile(r"ppt/slides/[\w-]+\.xml")
_SLIDE_LINK = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/slide"
_PAGE_STARTS = {"pptx": re.compile(r"slide-\d+"), "epub": re.compile("[^#]+")}
_NOT_CONTENT = "//script | //style | //template | //nav | //*[@hidden] | //comment()"
_MARKS = {"bold": "**", "italic": "*", "strike": "~~"}

Fields = dict[str, Any]  # of a `Block`


class _Refused(Exception):
    pass


def main(seconds: int) -> int:
    limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_AS: MEMORY_BYTES}
    for kind, limit in {**limits, resource.RLIMIT_CORE: 0}.items():
        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(kind, (limit, limit))
    # Mapped, since other processes share the file's position.
    content = mmap.mmap(sys.stdin.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        print(_convert(content[:]))
        return 0
    except _Refused as error:
        reason = str(error)
    except anydoc.EncryptedError:
        reason = "is encrypted. Save a copy without its password"
    except (anydoc.ResourceLimitError, MemoryError, RecursionError):
        reason = "is too large or too deeply nested to be read"
    except anydoc.UnsupportedError:
        reason = "is not an Office file or a book. If it is a ZIP archive, unpack it first"
    except Exception:  # each parser has errors of its own
        reason = "is damaged or cut short"
    print(reason, end="")
    return REFUSED


def _convert(content: bytes) -> str:
    kind: Any = anydoc.format_from_bytes(content)
    if kind is None and content.startswith(b"PK"):
        zipfile.ZipFile(io.BytesIO(content))  # to tell a damaged file from another kind
    if kind is None and not content.startswith((b"PK", b"\xd0\xcf")):
        kind, content = "epub", _book_of(_well_formed(content))
    elif kind == "epub":
        content = _zipped({name: _mended(name, own) for name, own in _members(content).items()})
    elif kind == "pptx":
        content = _zipped(_with_links_to_slides(_members(content)))
    reader = _Reader(anydoc.to_document(content, kind))
    pages = json.dumps(reader.pages(kind))
    if len(pages) > _MOST_TEXT_BYTES:
        raise _Refused(f"has over {_MOST_TEXT_BYTES >> 20} MB of text")
    return f"[{json.dumps(list(reader.pictures))}, {pages}]"


def _members(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(each.file_size for each in archive.infolist()) > _MOST_UNPACKED_BYTES:
            raise _Refused(f"unpacks to over {_MOST_UNPACKED_BYTES >> 30} GiB")
        return {name: archive.read(name) for name in archive.namelist()}


def _zipped(members: Mapping[str, bytes]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def _with_links_to_slides(members: dict[str, bytes]) -> dict[str, bytes]:
    """anydoc marks the start of a slide only if another one links to it."""
    slides = list(filter(_SLIDE.fullmatch, members))
    links = "".join(
        f'<Relationship Id="start{at}" Type="{_SLIDE_LINK}" Target="/{slide}"/>'
        for at, slide in enumerate(slides)
    )
    # A slide that was removed may have left its part behind, so a few carry the links.
    for slide in slides[:2] + slides[-2:]:
        name, end = slide.replace("slides/", "slides/_rels/") + ".rels", b"</Relationships>"
        if name in members:
            members[name] = members[name].replace(end, links.encode() + end)
    return members


def _book_of(page: bytes) -> bytes:
    """anydoc reads HTML only as the chapters of a book."""
    return _zipped(
        {
            "META-INF/container.xml": b'<container><rootfile full-path="book.opf"/></container>',
            "book.opf": b'<package><item id="a" href="a.html"/><itemref idref="a"/></package>',
            "a.html": page,
        }
    )


def _mended(name: str, content: bytes) -> bytes:
    """anydoc leaves out parts of a chapter that is not XML, and says nothing."""
    if name.lower().endswith(("html", ".htm")) and content.strip():
        try:
            expat.ParserCreate().Parse(re.sub(rb"&\w+;", b"", content), True)
        except (expat.ExpatError, ValueError):  # the latter for an encoding that it lacks
            return _well_formed(content)
    return content


def _well_formed(page: bytes) -> bytes:
    from lxml import etree, html

    try:
        page.decode()
        encoding: str | None = "utf-8"
    except UnicodeDecodeError:
        says_its_own = page.startswith(codecs.BOM_UTF16) or b"charset" in page[:4096].lower()
        encoding = None if says_its_own else "windows-1252"
    root = html.document_fromstring(page, html.HTMLParser(encoding=encoding, huge_tree=True))
    for element in root.xpath(_NOT_CONTENT):
        if element.getparent() is not None:
            element.drop_tree()
    # Browsers start the body at any element that does not belong in the head. libxml2 does not.
    if (body := root.find("body")) is None:
        body = etree.SubElement(root, "body")
    strays = "head/*[not(self::title or self::meta or self::link or self::base or self::noscript)]"
    body[:0] = root.xpath(strays)
    body.extend(list(body.itersiblings()))
    return etree.tostring(root)


class _Reader:
    """From anydoc's tree to flat blocks."""

    def __init__(self, document: anydoc.Document) -> None:
        self._document = document
        self._assets = document.assets
        self._notes = {note.id: (number, note) for number, note in enumerate(document.notes, 1)}
        self._cited: list[str] = []  # on this page
        self.pictures: dict[str, int] = {}

    def pages(self, kind: str) -> list[list[Fields]]:
        """Slides, sheets or chapters. Any other file is one page."""
        groups: list[list[anydoc.Block]] = [[]]
        has_begun = False  # what comes before the first start, such as a book's title, joins it
        for block in self._document.blocks:
            if _starts_page(block, kind):
                groups += [[]] * has_begun
                has_begun = True
            groups[-1].append(block)
        pages = []
        for group in groups:
            pages.append(list(self._blocks(group)))
            while self._cited:
                if cited := self._notes.pop(self._cited.pop(0), None):
                    text = f"[{cited[0]}] {self._flat(cited[1].blocks, pages[-1])}"
                    pages[-1].append({"kind": "footnote", "text": text})
        return pages

    def _blocks(self, blocks: Sequence[Any], level: int = 0) -> Iterator[Fields]:
        for block in blocks:
            match block.kind:
                case "heading" | "paragraph":
                    runs = block.content
                    if text := " ".join(self._text(runs).split()):
                        markup = " ".join(self._markup(runs).split())
                        is_marked = block.kind == "paragraph" and markup != markdown.inline(text)
                        own = {"markup": markup} if is_marked else {"level": block.level or 0}
                        yield {"kind": block.kind, "text": text, **own}
                    yield from self._figures(runs)
                case "list":
                    yield from self._items(block.list, level)
                case "table":
                    yield from self._table(block.table)
                case "block_quote":
                    yield from self._blocks(block.blocks, level)
                case "code_block":
                    language = re.sub(r"[^\w+#.-]", "", block.lang or "")
                    yield {"kind": "code", "text": block.text.strip("\n"), "language": language}
                case "math":
                    yield {"kind": "formula", "text": block.text}

    def _items(self, items: anydoc.List, level: int) -> Iterator[Fields]:
        for number, item in enumerate(items.items, items.start):
            label = item.marker_label or _label(items.marker, number)
            blocks = self._blocks(item.blocks, level + 1)
            if (first := next(blocks, None)) and first["kind"] == "paragraph":
                is_number = re.fullmatch(r"\d{1,9}[.)]", label)
                first |= {
                    "kind": "list_item",
                    "level": level,
                    "marker": label if is_number else "-",
                }
                if label and not is_number:  # Markdown has no such marker, and others cite it
                    first["text"] = f"{label} {first['text']}"
                    if "markup" in first:
                        first["markup"] = f"{markdown.inline(label)} {first['markup']}"
            yield from filter(None, [first])
            yield from blocks

    def _table(self, table: Any) -> Iterator[Fields]:
        if table.kind == "layout":
            cells = (slot.cell for row in table.grid for slot in row if slot.cell)
            yield from self._blocks([block for cell in cells for block in cell.blocks])
            return
        rows: list[list[str]] = []
        figures: list[Fields] = []
        for slots in table.grid:
            rows.append(row := [])
            for slot in slots:
                own = slot.cell and self._flat(slot.cell.blocks, figures)
                row.append(rows[slot.origin_row][slot.origin_col] if own is None else own)
        if rows := list(filter(any, rows)):
            yield {"kind": "table", "rows": rows}
        yield from figures

    def _flat(self, blocks: Sequence[Any], figures: list[Fields]) -> str:
        """As one line. Their figures are added to that list."""
        texts = []
        for each in self._blocks(blocks):
            if each["kind"] == "figure":
                figures.append(each)
            elif each["kind"] == "formula":
                texts.append(f"${each['text']}$")
            else:
                texts.append(each.get("text") or "; ".join(map(", ".join, each.get("rows", ()))))
        return " ".join(texts)

    def _text(self, runs: Sequence[Any]) -> str:
        return "".join(map(self._piece, runs))

    def _piece(self, run: Any) -> str:
        match run.kind:
            case "text":
                return run.text
            case "link":
                return self._text(run.content)
            case "math":
                return f"${run.text}$"
            case "checkbox":
                return "☒" if run.checked else "☐"
            case "note_ref" if run.note_id in self._notes:
                self._cited.append(run.note_id)
                return f"[{self._notes[run.note_id][0]}]"
        return "" if run.kind == "anchor" else " "

    def _markup(self, runs: Sequence[Any]) -> str:
        pieces = []
        for (marks, address), alike in groupby(runs, _look):
            text = self._text(list(alike))
            inner = markdown.code_span(text) if marks == "`" else markdown.inline(text)
            if address:
                inner = f"[{markdown.label(inner)}]({quote(address, safe=':/?#@!$&+,;=%*')})"
            elif marks != "`":
                inner = marks + inner + marks[::-1]
            before, after = (" " * end.isspace() for end in (text[:1], text[-1:]))
            pieces.append(before + inner + after if text.strip() else text)
        return "".join(pieces)

    def _figures(self, runs: Sequence[Any]) -> Iterator[Fields]:
        for run in runs:
            if run.kind == "link":
                yield from self._figures(run.content)
            elif run.kind == "image":
                kind, _, data = (run.source.url or "").removeprefix("data:").partition(";base64,")
                if run.source.asset_id is not None:
                    asset = self._assets[run.source.asset_id]
                    kind, data = asset.media_type, base64.b64encode(asset.data).decode()
                figure: Fields = {"kind": "figure", "text": " ".join((run.alt or "").split())}
                if _PICTURE.fullmatch(kind):
                    figure["image"] = self.pictures.setdefault(data, len(self.pictures))
                yield figure


def _starts_page(block: Any, kind: str) -> bool:
    if kind in ("xlsx", "ods"):
        return block.kind == "heading"
    if kind not in _PAGE_STARTS or block.kind != "paragraph":
        return False
    return any(_PAGE_STARTS[kind].fullmatch(run.anchor or "") for run in block.content[:1])


def _look(run: Any) -> tuple[str, str]:
    """Its marks of emphasis, and the address that it links to."""
    if run.kind == "link":
        is_safe = re.match("(?i)(?:https?|mailto):", run.target.value)
        return "", run.target.value if is_safe else ""
    if run.kind != "text":
        return "", ""
    marks = "".join(mark for name, mark in _MARKS.items() if getattr(run.style, name))
    return "`" if run.style.code else marks, ""


def _label(family: str, number: int) -> str:
    if family == "bullet":
        return ""
    text = str(number)
    if family.endswith("alpha") and number > 0:
        text = chr(ord("a") + (number - 1) % 26) * min((number + 25) // 26, 9)
    elif family.endswith("roman") and 0 < number < 40:
        units = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
        text = "x" * (number // 10) + units[number % 10]
    return f"{text.upper() if family.startswith('upper') else text}."


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
