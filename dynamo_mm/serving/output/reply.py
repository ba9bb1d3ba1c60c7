"""Splits a model's text, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dynamo_mm.serving.output.calls import CallDelta, CallReader
from dynamo_mm.serving.output.markup import Calls, Thinking, ThoughtFormat
from dynamo_mm.serving.output.scanner import Scanner

_GAPS = ("", " ", "\n", "\n\n")  # between content and a call


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """Each state takes what it can of the text, and returns the rest for the next state."""

    def __init__(self, thinking: Thinking, thought: ThoughtFormat, calls: Calls | None) -> None:
        self._reader = CallReader(calls) if calls else None
        markers = self._reader.markers if self._reader else ()
        self._call_start = Scanner(gap + marker for marker in markers for gap in _GAPS)
        self._thought_start = thought.opening
        self._thought_end = Scanner([thought.closing, "\n" + thought.closing])
        self._pending = ""  # the undecided start of the answer
        self._marker = ""  # at which a call may have begun
        self._unread = 0  # the length of the text since then
        self._trims_newlines = thinking is Thinking.OPEN
        self._state: Callable[[str, bool, Parsed], str] = {
            Thinking.NEVER: self._content,
            Thinking.MAYBE: self._start,
            Thinking.OPEN: self._reasoning,
        }[thinking]

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._reader and self._reader.count and not self._reader.has_unfinished_call)

    def feed(self, text: str, final: bool) -> Parsed:
        reply = Parsed()
        while text := self._state(text, final, reply):
            pass
        return reply

    def _start(self, text: str, final: bool, reply: Parsed) -> str:
        text, self._pending = self._pending + text, ""
        start = text.lstrip()
        if start.startswith(self._thought_start):
            self._state, self._trims_newlines = self._reasoning, True
            return start.removeprefix(self._thought_start)
        if self._thought_start.startswith(start) and not final:
            self._pending = text
            return ""
        self._state = self._content
        return text

    def _trim(self, text: str) -> str:
        if self._trims_newlines:
            text = text.lstrip("\n")
            self._trims_newlines = not text
        return text

    def _reasoning(self, text: str, final: bool, reply: Parsed) -> str:
        thought, tag, rest = self._thought_end.feed(self._trim(text), final=final)
        reply.reasoning += thought
        if tag:
            self._state, self._trims_newlines = self._content, True
        return rest

    def _content(self, text: str, final: bool, reply: Parsed) -> str:
        content, marker, rest = self._call_start.feed(self._trim(text), final=final)
        reply.content += content
        if marker and self._reader:
            self._reader.begin()
            self._state, self._marker, self._unread = self._calls, marker, 0
        return marker + rest

    def _calls(self, text: str, final: bool, reply: Parsed) -> str:
        assert self._reader
        self._unread += len(text)
        pieces, rest = self._reader.feed(text, final)
        reply.calls += pieces
        if rest is None:
            return ""
        self._state = self._content
        if len(rest) < self._unread:
            return rest
        reply.content += self._marker  # no call began there
        return rest.removeprefix(self._marker)
