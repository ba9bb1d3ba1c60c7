"""Reads tool calls as they arrive, in any family's spelling, and gives their arguments as JSON."""

import re
import secrets
from dataclasses import dataclass

from dynamo_mm.serving.output import literals
from dynamo_mm.serving.output.literals import (
    QUOTES,
    ArrivingText,
    MismatchError,
    Parsing,
    as_string,
)
from dynamo_mm.serving.output.markup import (
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    MISTRAL_ARGUMENTS,
    MISTRAL_ID,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    Calls,
)
from dynamo_mm.serving.output.parameters import parameter_types

_FENCE = "```"
# By its opening, the closing of a wrapping that a model may put in place of its own tags.
_WRAPPINGS = {_FENCE + "tool_code": _FENCE, _FENCE + "tool_call": _FENCE}
_LLAMA_WRAPPINGS = {"<|python_start|>": "<|python_end|>", "<|python_tag|>": ""}
_LLAMA_WRAPPINGS |= {_FENCE + "json": _FENCE}
_NAME_CHARACTER = re.compile(r"[\w.:-]")
_NAME_KEYS = ("name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_TYPES_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


@dataclass
class CallDelta:
    """A piece of a tool call. Only the first piece has an id and a name."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


class CallReader:
    """Reads from one of `markers` to the end of the calls there, any number of times.

    A call that the grammar vouches for is given out piece by piece. Any other is held until it is
    whole, since it may yet turn out to be ordinary text.
    """

    def __init__(self, calls: Calls) -> None:
        form = calls.format
        self.count = 0
        self.has_unfinished_call = False
        self._calls = calls
        self._parameters = {f.name: f.parameters or {} for f in calls.functions}
        self._wrappings = _WRAPPINGS | (
            {form.opening: form.closing} if form.opening else _LLAMA_WRAPPINGS
        )
        self.markers = [*self._wrappings, FUNCTION_OPEN, *(() if form.opening else "{[")]
        self.begin()

    def begin(self) -> None:
        self._text = ArrivingText()
        self._reading = self._read()
        self._done_to = 0
        self._is_vouched = self._is_in_call = False
        self._name = ""
        self._held: list[tuple[str, list[str]]] = []  # names, unless given out, and arguments
        self._ready: list[CallDelta] = []
        self._is_surplus = False

    def feed(self, piece: str, final: bool) -> tuple[list[CallDelta], str | None]:
        """Return the new pieces of calls and, once the reading is over, the text that is left."""
        text = self._text
        text.text += piece
        text.is_complete = final
        rest = None
        try:
            next(self._reading)
        except StopIteration:
            rest = text.text[text.at :]
        except MismatchError:
            rest = self._give_up()
        if self._is_vouched:
            self._release()
        ready, self._ready = self._ready, []
        return ready, rest

    def _give_up(self) -> str:
        text = self._text
        if self._is_vouched:
            self.has_unfinished_call |= self._is_in_call
            if text.ran_out:  # a call that is cut off is not content
                return ""
            return text.text[text.at if self._is_in_call else self._done_to :]
        # Models often stop one bracket short.
        if self._held and not self._is_in_call and not text.text[text.at :].strip():
            self._release()
            return ""
        return text.text[self._done_to :]

    def _release(self) -> None:
        for name, pieces in self._held:
            arguments = "".join(pieces)
            if name:
                self._is_surplus = self.count > 0 and not self._calls.several
            if self._is_surplus:
                continue
            if name:
                call_id = "call_" + secrets.token_hex(12)
                self._ready.append(CallDelta(self.count, arguments, call_id, name))
                self.count += 1
            elif arguments:
                self._ready.append(CallDelta(self.count - 1, arguments))
        self._held = [("", [])] if self._is_in_call else []

    def _write(self, piece: str) -> None:
        self._held[-1][1].append(piece)

    def _finish_call(self) -> None:
        self._write("}")
        self._is_in_call = False
        if self._is_vouched:
            self._done_to = self._text.at

    def _read(self) -> Parsing[None]:
        text = self._text
        opening = yield from text.skip(*self._wrappings)
        closing = self._wrappings.get(opening)
        own = self._calls.format.opening
        self._is_vouched = self._calls.required or bool(own and own == opening)
        while True:
            if (yield from text.skip("[")):
                yield from self._call()
                while (yield from text.has_item("]", is_first=False)):
                    yield from self._call()
            else:
                yield from self._call()
            self._release()
            yield from text.skip(",", ";")
            if is_closed := (yield from text.skip(closing or "")):
                yield from text.skip(",", ";")
            yield from text.skip()
            self._done_to = text.at
            if is_closed or not closing:
                return

    def _call(self) -> Parsing[None]:
        text = self._text
        start = yield from text.skip("{", FUNCTION_OPEN)
        if start == "{":
            yield from self._json_call()
            return
        name = yield from text.run_of(_NAME_CHARACTER)
        name = name if name in self._parameters else name.removeprefix("call:")
        self._check(name)
        if start:
            yield from self._xml_call(name)
            return
        if (yield from text.take(MISTRAL_ID)):
            yield from text.run_of(_NAME_CHARACTER)
        yield from text.take(MISTRAL_ARGUMENTS)
        yield from self._arguments(name, text)

    def _check(self, name: str) -> None:
        if name not in self._parameters:
            raise MismatchError

    def _start_call(self, name: str) -> None:
        self._held.append((name, ["{"]))
        self._name, self._is_in_call = name, True

    def _json_call(self, *, is_wrapped: bool = False) -> Parsing[None]:
        """From behind the brace of an object with a name and arguments, in either order."""
        text = self._text
        name, arguments_at, is_first, is_read = "", 0, True, False
        while (yield from text.has_item("}", is_first=is_first)):
            key, is_first = (yield from literals.read_key(text, ":")), False
            is_wrapping = key == "function" and not (name or is_read or is_wrapped)
            if is_wrapping and (yield from text.skip("{")):  # as OpenAI's API has it
                yield from self._json_call(is_wrapped=True)
                is_read = True
            elif key in _NAME_KEYS and not name:
                name = yield from literals.decode_string(text, (yield from text.need(*QUOTES)))
                self._check(name)
            elif key in _ARGUMENT_KEYS and not arguments_at:
                arguments_at = text.at
                if not name:
                    yield from literals.read_value(text, lambda _: None)
            elif key in ("type", "id"):
                yield from literals.decode_string(text, (yield from text.need(*QUOTES)))
            else:
                raise MismatchError
            if name and arguments_at and not is_read:
                here, text.at, is_read = text.at, arguments_at, True
                yield from self._json_arguments(name)
                text.at = max(here, text.at)
        if not is_read:
            if not (name and self._is_vouched):
                raise MismatchError
            self._start_call(name)
            self._finish_call()

    def _json_arguments(self, name: str) -> Parsing[None]:
        text = self._text
        if quote := (yield from text.skip(*QUOTES)):
            source = yield from literals.decode_string(text, quote)
            text = ArrivingText(source or "{}", is_complete=True)
        elif (yield from text.take("null", "None")):
            text = ArrivingText("{}", is_complete=True)
        yield from self._arguments(name, text)

    def _arguments(self, name: str, text: ArrivingText) -> Parsing[None]:
        closing = "}" if (yield from text.need("{", "(")) == "{" else ")"
        self._start_call(name)
        is_first = True
        while (yield from text.has_item(closing, is_first=is_first)):
            key = yield from literals.read_key(text, ":", "=")
            types = self._start_parameter(key, is_first=is_first)
            # Llama 4's template teaches it to put every value in quotes.
            if "string" not in types and (quote := (yield from text.skip(*QUOTES))):
                self._write(_typed((yield from literals.decode_string(text, quote)), types))
            else:
                yield from literals.read_value(text, self._write)
            is_first = False
        self._finish_call()

    def _xml_call(self, name: str) -> Parsing[None]:
        text = self._text
        yield from text.need(">")
        yield from text.skip()
        if (yield from text.peek()) == "{":  # as Llama 3.1 fills these tags
            yield from self._arguments(name, text)
            yield from text.need(FUNCTION_CLOSE)
            return
        self._start_call(name)
        is_first, endings = True, ("\n" + PARAMETER_CLOSE, PARAMETER_CLOSE)
        while (yield from text.need(PARAMETER_OPEN, FUNCTION_CLOSE)) == PARAMETER_OPEN:
            key = yield from literals.read_key(text, ">")
            types = self._start_parameter(key, is_first=is_first)
            yield from text.take("\n")
            if types == {"string"}:
                yield from literals.read_string(text, self._write, *endings)
            else:
                self._write(_typed((yield from literals.decode_string(text, *endings)), types))
            is_first = False
        self._finish_call()

    def _start_parameter(self, key: str, *, is_first: bool) -> set[str]:
        self._write(f"{'' if is_first else ', '}{as_string(key)}: ")
        return parameter_types(self._parameters[self._name], key)


def _typed(source: str, types: set[str]) -> str:
    """The JSON of a value that was written as text. It stays text unless it has one of `types`."""
    value = literals.whole_value(source)
    if value and value[0] != '"':
        number = "integer" if value.lstrip("-").isdigit() else "number"
        if "string" not in types or _TYPES_BY_INITIAL.get(value[0], number) in types:
            return value
    return as_string(source)
