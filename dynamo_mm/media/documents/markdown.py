"""Blocks and plain text as Markdown. Only what would be taken for markup is escaped."""

import re
from collections.abc import Callable, Sequence

from dynamo_mm.media.documents.blocks import Block

_ATTRIBUTES = r"""\s+[A-Za-z_:](?:[^<>"']|"[^"]*"|'[^']*')*"""
_HTML = rf"<(?=/?[A-Za-z][A-Za-z0-9-]*(?:\s*/?|{_ATTRIBUTES})>|[!?].*>|[^\s<>]+[@:][^\s<>]*>)"
_INLINE = re.compile(
    # OCR models write formulas within a line between dollars. Prices do not pair up so.
    r"(?P<formula>(?<![\w\\])\$(?=[^$]*[\\^_])[^\s$][^$`]*(?<![\s\\])\$(?!\d))"
    rf"|(?P<run>\*+|_+|~+)|{_HTML}|&(?=#?\w+;)|`|\](?=[(:])|\\(?=[!-/:-@\[-`{{-~])"
)
_BLOCK_START = re.compile(
    r"^(?:\d{1,9}(?=[.)](?: |$))|(?=>|<[A-Za-z/!?]|(?:#+|[-+*])(?: |$)|~~~|[-*_ ]+$))"
)


def without_margins(blocks: Sequence[Block]) -> list[Block]:
    """Of one page. A reader often takes a page's only line for a running header."""
    body = [each for each in blocks if each.kind not in ("page_header", "page_footer")]
    return body or [each for each in blocks if any(map(str.isalpha, each.text))]


def to_markdown(blocks: Sequence[Block], link: Callable[[Block], str] = lambda _: "") -> str:
    """Of one page, without running headers. `link` gives a figure's address, if it has one."""
    pieces: list[str] = []
    indents = [0]  # of the next item, by its level
    for block in without_margins(blocks):
        if block.kind != "list_item":
            pieces += ["\n\n", _block(block, link)]
            indents = [0]
            continue
        is_first, marker = len(indents) == 1, block.marker or "-"
        del indents[block.level + 1 :]
        text = f"{' ' * indents[-1]}{marker} {_running(block)}"
        pieces += ["\n\n" if is_first else "\n", text]
        indents.append(indents[-1] + len(marker.split()[0]) + 1)
    return "".join(pieces[1:])


def _block(block: Block, link: Callable[[Block], str]) -> str:
    match block.kind:
        case "heading":
            return heading(block.text, max(block.level, 1))
        case "table":
            return table(block.rows)
        case "formula":
            return formula(block.text)
        case "code":
            return code(block.text, block.language)
        case "figure" if address := link(block):
            return f"![{label(inline(block.text))}]({address})"
        case "figure":
            return f"<!-- image -->\n\n{paragraph(block.text)}".rstrip()
        case "markdown":
            return block.text
    return _running(block)


def _running(block: Block) -> str:
    return _BLOCK_START.sub(r"\g<0>\\", block.markup or inline(block.text))


def label(markup: str) -> str:
    """For between the brackets of a link."""
    return re.sub(r"(\\.)|[][\\]", lambda found: found[1] or f"\\{found[0]}", markup)


def inline(text: str) -> str:
    text = " ".join(text.split())

    def escape(found: re.Match[str]) -> str:
        if found["formula"]:
            return _latex(found[0])
        if run := found["run"]:
            before, after = text[: found.start()][-1:] or " ", text[found.end() :][:1] or " "
            is_in_word = run[0] == "_" and (before + after).isalnum()
            if is_in_word or before == after == " " or text.count(run[0]) == len(run):
                return run
        return "".join(f"\\{each}" for each in found[0])

    return _INLINE.sub(escape, text)


def paragraph(text: str) -> str:
    return _BLOCK_START.sub(r"\g<0>\\", inline(text))


def heading(text: str, level: int) -> str:
    return "#" * min(level, 6) + re.sub(r" (?=#+$)", r" \\", f" {inline(text)}")


def formula(latex: str) -> str:
    return f"$${_latex(' '.join(latex.split()))}$$"


def code(text: str, language: str) -> str:
    fence = _fence(text).ljust(3, "`")
    return f"{fence}{language}\n{text}\n{fence}"


def code_span(text: str) -> str:
    fence, text = _fence(text), " ".join(text.split())
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is its head."""
    width = max(map(len, rows))
    lines = [[inline(cell).replace("|", r"\|") for cell in row] for row in rows]
    lines.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(line + [''] * (width - len(line)))} |" for line in lines)


def _fence(text: str) -> str:
    return max(re.findall("`+", text), default="") + "`"


def _latex(text: str) -> str:
    """A space means nothing to LaTeX, and keeps a viewer that lacks it from seeing a tag."""
    return re.sub(_HTML, "< ", text)
