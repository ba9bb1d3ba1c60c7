"""Splits a model's text, as it arrives, into reasoning, content and tool calls."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dynamo_mm.server.output.markup import THINK_CLOSE, THINK_OPEN, CallFormat, Thinking
from dynamo_mm.server.output.scanner import Scanner


@dataclass
class CallDelta:
    """A piece of a tool call. Only the first piece has an id and a name."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """Each state takes what it can of the text, and returns the rest for the next state."""

    def __init__(self, thinking: Thinking, call_format: CallFormat, names: Sequence[str]) -> None:
        self.calls = 0
        self._names = {
            gap + call_format.opening + call_format.header(name): name
            for name in names
            for gap in ("", " ", "\n", "\n\n")
        }
        self._headers = Scanner(self._names)
        self._thought_end = Scanner([THINK_CLOSE, "\n" + THINK_CLOSE])
        self._call_opening = call_format.opening
        self._call_ending = call_format.ending + call_format.closing
        self._pending = ""  # the undecided start of the answer, or what is left of a call's ending
        self._trims_newlines = thinking is Thinking.OPEN
        self._depth = 0
        self._in_string = self._escaped = False
        self._state: Callable[[str, bool, Reply], str] = {
            Thinking.NEVER: self._content,
            Thinking.MAYBE: self._start,
            Thinking.OPEN: self._reasoning,
        }[thinking]

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    @property
    def is_in_call(self) -> bool:
        return self._state == self._arguments

    def feed(self, text: str, final: bool) -> Reply:
        reply = Reply()
        while text := self._state(text, final, reply):
            pass
        return reply

    def _start(self, text: str, final: bool, reply: Reply) -> str:
        text, self._pending = self._pending + text, ""
        start = text.lstrip()
        if start.startswith(THINK_OPEN):
            self._state, self._trims_newlines = self._reasoning, True
            return start.removeprefix(THINK_OPEN)
        if THINK_OPEN.startswith(start) and not final:
            self._pending = text
            return ""
        self._state = self._content
        return text

    def _trim(self, text: str) -> str:
        if self._trims_newlines:
            text = text.lstrip("\n")
            self._trims_newlines = not text
        return text

    def _reasoning(self, text: str, final: bool, reply: Reply) -> str:
        thought, tag, rest = self._thought_end.feed(self._trim(text), final=final)
        reply.reasoning += thought
        if tag:
            self._state, self._trims_newlines = self._content, True
        return rest

    def _content(self, text: str, final: bool, reply: Reply) -> str:
        content, header, rest = self._headers.feed(self._trim(text))
        reply.content += content
        if final and not header:
            held = self._headers.feed("", final=True)[0]
            # A call that is cut off before the end of its name is not content.
            if not (self._call_opening and self._call_opening in held):
                reply.content += held
        if header:
            call_id = "call_" + secrets.token_hex(12)
            reply.calls.append(CallDelta(self.calls, id=call_id, name=self._names[header]))
            self.calls += 1
            self._state = self._arguments
        return rest

    def _arguments(self, text: str, final: bool, reply: Reply) -> str:
        end = self._end_of_object(text)
        if end is not None:
            self._state, self._pending = self._ending, self._call_ending
        if piece := text[:end]:
            if not reply.calls:
                reply.calls.append(CallDelta(self.calls - 1))
            reply.calls[-1].arguments += piece
        return text[len(piece) :]

    def _end_of_object(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if self._depth <= 0:
                    self._depth = 0
                    return index + 1
        return None

    def _ending(self, text: str, final: bool, reply: Reply) -> str:
        for index, character in enumerate(text):
            if self._pending.startswith(character):
                self._pending = self._pending[1:]
            elif not (self._pending and character.isspace()):
                self._state, self._trims_newlines = self._content, True
                return text[index:]
        return ""
