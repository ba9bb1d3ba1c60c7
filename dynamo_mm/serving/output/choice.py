"""Turns one choice's tokens into text, at a cost per token that does not grow with the text."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from dynamo_mm.protocol.request import Token
from dynamo_mm.serving.options import SamplingOptions
from dynamo_mm.serving.output.calls import CallDelta
from dynamo_mm.serving.output.reply import ReplyParser
from dynamo_mm.serving.output.scanner import Scanner
from dynamo_mm.serving.output.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Delta:
    """What one token adds to a choice."""

    index: int
    token: Token
    content: str
    finish_reason: str | None
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


class Choice:
    def __init__(
        self,
        index: int,
        vocabulary: Vocabulary,
        options: SamplingOptions,
        parser: ReplyParser | None,
    ) -> None:
        self.tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.stop_string: str | None = None  # the one that ended it
        self._index = index
        self._bytes = vocabulary.bytes
        self._texts = (
            vocabulary.texts_without_special if options.skip_special_tokens else vocabulary.texts
        )
        self._decoder = _Utf8Decoder("replace")
        self._mid_character = False
        stops = [options.stop] if isinstance(options.stop, str) else options.stop
        self._stops = Scanner(stops) if stops else None
        self._keeps_stop = options.include_stop_str_in_output
        self._min_tokens = options.min_tokens
        self._parser = parser

    def feed(self, token: Token) -> Delta:
        self.tokens += 1
        finish = token.finish_reason
        text = "" if finish == "stop" and not self._keeps_stop else self._texts[token.token_id]
        if text is None or self._mid_character:
            data = b"" if text == "" else self._bytes[token.token_id]
            text = self._decoder.decode(data, final=finish is not None)
            self._mid_character = bool(self._decoder.getstate()[0])
        if self._stops:
            text, stop, _ = self._stops.feed(
                text, final=finish is not None, match=self.tokens > self._min_tokens
            )
            if stop:
                finish, self.stop_string = "stop", stop
                text += stop if self._keeps_stop else ""
        self.finish_reason = finish
        parser = self._parser
        if parser is None:
            return Delta(self._index, token, text, finish)
        was_reasoning = parser.is_reasoning
        reply = parser.feed(text, finish is not None)
        self.reasoning_tokens += was_reasoning or parser.is_reasoning
        if finish == "stop" and parser.has_whole_calls:
            finish = self.finish_reason = "tool_calls"
        return Delta(self._index, token, reply.content, finish, reply.reasoning, reply.calls)


class EmptyChoice(Choice):
    """For a request that wants no answer. Workers always give a token, which is dropped."""

    def feed(self, token: Token) -> Delta:
        self.finish_reason = "length"
        return Delta(self._index, token, "", self.finish_reason)
