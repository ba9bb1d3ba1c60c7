"""Reads values as JSON, Python or Gemma spells them, while they arrive, and writes them as JSON.

A reader is a generator that yields when it needs more text. So what it makes of a text cannot
depend on where the text was cut.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from dynamo_mm.serving.output.markup import GEMMA_QUOTE

_T = TypeVar("_T")
Parsing = Generator[None, None, _T]
Write = Callable[[str], object]

QUOTES = ('"""', "'''", '"', "'", GEMMA_QUOTE)
KEY_CHARACTER = re.compile(r"""[^\x00-\x1f:=,(){}\[\]<>"']""")
_SPACE, _WORD = re.compile(r"\s"), re.compile(r"[-+.\w]")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_SHORT_FLOAT = re.compile(r"-?(\d{1,99}\.|\.\d+)", re.ASCII)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_MAX_DEPTH = 100


class MismatchError(Exception):
    """The text is not what the reader reads."""


class ArrivingText:
    def __init__(self, text: str = "", *, is_complete: bool = False) -> None:
        self.text = text
        self.is_complete = is_complete
        self.at = 0
        self.ran_out = False  # a reader has looked past the end

    def peek(self, ahead: int = 0) -> Parsing[str]:
        while self.at + ahead >= len(self.text):
            if self.is_complete:
                self.ran_out = True
                return ""
            yield
        return self.text[self.at + ahead]

    def character(self) -> Parsing[str]:
        if not (character := (yield from self.peek())):
            raise MismatchError
        self.at += 1
        return character

    def take(self, *options: str) -> Parsing[str]:
        """Pass over the first of the options that comes next, if any."""
        for option in options:
            for ahead, character in enumerate(option):
                if (yield from self.peek(ahead)) != character:
                    break
            else:
                self.at += len(option)
                return option
        return ""

    def run_of(self, characters: re.Pattern[str]) -> Parsing[str]:
        start = self.at
        while characters.match((yield from self.peek())):
            self.at += 1
        return self.text[start : self.at]

    def skip(self, *options: str) -> Parsing[str]:
        """As `take`, behind any whitespace."""
        yield from self.run_of(_SPACE)
        return (yield from self.take(*options))

    def need(self, *options: str) -> Parsing[str]:
        if not (found := (yield from self.skip(*options))):
            raise MismatchError
        return found

    def has_item(self, closing: str, *, is_first: bool) -> Parsing[bool]:
        """Pass over the comma before a list's next item, or else over the list's end."""
        if not is_first and (yield from self.need(",", closing)) == closing:
            return False
        return not (yield from self.skip(closing))


def read_value(text: ArrivingText, write: Write, depth: int = 0) -> Parsing[None]:
    if quote := (yield from text.skip(*QUOTES)):
        yield from read_string(text, write, quote)
    elif bracket := (yield from text.take(*_BRACKETS)):
        if depth > _MAX_DEPTH:
            raise MismatchError
        is_object, is_first = bracket == "{", True
        write("{" if is_object else "[")
        while (yield from text.has_item(_BRACKETS[bracket], is_first=is_first)):
            write("" if is_first else ", ")
            if is_object:
                write(as_string((yield from read_key(text, ":"))) + ": ")
            yield from read_value(text, write, depth + 1)
            is_first = False
        write("}" if is_object else "]")
    else:
        write(_scalar((yield from text.run_of(_WORD))))


def _scalar(word: str) -> str:
    if word in _WORDS.values() or _NUMBER.fullmatch(word):
        return word
    if _SHORT_FLOAT.fullmatch(word):
        return repr(float(word))
    if word not in _WORDS:
        raise MismatchError
    return _WORDS[word]


def read_key(text: ArrivingText, *endings: str) -> Parsing[str]:
    if quote := (yield from text.skip(*QUOTES)):
        key = yield from decode_string(text, quote)
    elif not (key := (yield from text.run_of(KEY_CHARACTER)).rstrip()):
        raise MismatchError
    yield from text.need(*endings)
    return key


def read_string(text: ArrivingText, write: Write, *endings: str) -> Parsing[None]:
    """From behind its opening quote. Only JSON's and Python's quotes have escapes."""
    has_escapes = endings[0][0] in "'\""
    write('"')
    while not (yield from text.take(*endings)):
        character = yield from text.character()
        if character == "\\" and has_escapes:
            write((yield from _read_escape(text)))
        else:
            write(as_string(character)[1:-1])
    write('"')


def decode_string(text: ArrivingText, *endings: str) -> Parsing[str]:
    pieces: list[str] = []
    yield from read_string(text, pieces.append, *endings)
    return json.loads("".join(pieces))


def _read_escape(text: ArrivingText) -> Parsing[str]:
    letter = yield from text.character()
    if letter in '"\\/bfnrt':
        return "\\" + letter
    if letter not in _HEX_DIGITS:
        return as_string(letter if letter == "'" else "\\" + letter)[1:-1]
    digits = ""
    for _ in range(_HEX_DIGITS[letter]):
        digits += yield from text.character()
    try:
        return as_string(chr(int(digits, 16)))[1:-1]
    except (ValueError, OverflowError):
        raise MismatchError from None


def as_string(value: str) -> str:
    """Half of a surrogate pair stays an escape, since UTF-8 cannot hold it."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def whole_value(source: str) -> str | None:
    """The JSON of a text that is one value and nothing else."""
    text = ArrivingText(source.strip(), is_complete=True)
    pieces: list[str] = []
    try:
        next(read_value(text, pieces.append), None)
    except MismatchError:
        return None
    return "".join(pieces) if text.at == len(text.text) else None
