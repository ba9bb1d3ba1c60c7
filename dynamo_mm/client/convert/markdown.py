"""Plain text as Markdown that shows it. Only what would be taken for markup is escaped."""

import re
from collections.abc import Sequence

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
