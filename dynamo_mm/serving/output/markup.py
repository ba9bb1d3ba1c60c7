"""The text in which models write their reasoning and their tool calls."""

import json
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from dynamo_mm.serving.ask import Function

GEMMA_QUOTE = '<|"|>'
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
MISTRAL_ARGUMENTS, MISTRAL_ID = "[ARGS]", "[CALL_ID]"


class Thinking(Enum):
    """Whether an answer starts with reasoning."""

    NEVER = auto()
    MAYBE = auto()  # if the model writes the opening tag
    OPEN = auto()  # the prompt ends with the opening tag


@dataclass(frozen=True)
class ThoughtFormat:
    opening: str
    closing: str


THINK_TAGS = ThoughtFormat("<think>", "</think>")
THOUGHT_FORMATS = (
    THINK_TAGS,
    ThoughtFormat("[THINK]", "[/THINK]"),  # Mistral's
    ThoughtFormat("<|channel>thought", "<channel|>"),  # Gemma 4's
)


class Syntax(Enum):
    """How a call's arguments are written."""

    JSON = auto()  # {"city": "Oslo"}
    PYTHON = auto()  # city="Oslo"
    XML = auto()  # <parameter=city>Oslo</parameter>
    GEMMA = auto()  # city:<|"|>Oslo<|"|>


@dataclass(frozen=True)
class CallFormat:
    """A call is its header, its arguments and `ending`, between the tags."""

    opening: str
    before_name: str
    after_name: str
    ending: str
    closing: str
    syntax: Syntax = Syntax.JSON
    is_list: bool = False  # one pair of tags holds all calls, in square brackets
    between: str | None = ", "  # None where the model writes one call at a time

    def header(self, name: str) -> str:
        return self.before_name + name + self.after_name

    def start(self, name: str) -> str:
        """Everything ahead of the first call's arguments."""
        return self.opening + "[" * self.is_list + self.header(name)

    def write(self, *calls: tuple[str, Any]) -> str:
        """Takes names and arguments. It serves the formats whose syntax is JSON."""
        texts = [self.header(name) + _as_json(arguments) + self.ending for name, arguments in calls]
        between = self.between or ""
        if self.is_list:
            return f"{self.opening}[{between.join(texts)}]{self.closing}"
        return between.join(self.opening + text + self.closing for text in texts)


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES_CALLS = CallFormat(
    "<tool_call>", "\n" + _NAME, _ARGUMENTS, "}\n", "</tool_call>", between="\n"
)
_MISTRAL_CALLS = CallFormat("[TOOL_CALLS]", "", MISTRAL_ARGUMENTS, "", "", between="")
_MISTRAL_LIST = CallFormat("[TOOL_CALLS]", _NAME, _ARGUMENTS, "}", "", is_list=True)
# A template takes the first that it writes, so those without a tag come last.
CALL_FORMATS = {
    "hermes": HERMES_CALLS,
    "xml": CallFormat(
        "<tool_call>",
        "\n" + FUNCTION_OPEN,
        ">\n",
        FUNCTION_CLOSE + "\n",
        "</tool_call>",
        Syntax.XML,
        between="\n",
    ),
    "nemotron": CallFormat("<TOOLCALL>", _NAME, _ARGUMENTS, "}", "</TOOLCALL>", is_list=True),
    "mistral_args": _MISTRAL_CALLS,
    "mistral_list": _MISTRAL_LIST,
    "gemma": CallFormat(
        "<|tool_call>", "call:", "{", "}", "<tool_call|>", Syntax.GEMMA, between=""
    ),
    "tagged_python": CallFormat(
        "<|tool_call_start|>", "", "(", ")", "<|tool_call_end|>", Syntax.PYTHON, is_list=True
    ),
    "llama_python": CallFormat("", "", "(", ")", "", Syntax.PYTHON, is_list=True),
    "llama_json": CallFormat("", _NAME, '", "parameters": ', "}", "", between=None),
}
# Where a vocabulary has one of these as a token, it is read and written as that token.
TAGS = frozenset(
    {tag for form in CALL_FORMATS.values() for tag in (form.opening, form.closing) if tag}
    | {tag.removesuffix("thought") for f in THOUGHT_FORMATS for tag in (f.opening, f.closing)}
    | {GEMMA_QUOTE, MISTRAL_ARGUMENTS, MISTRAL_ID}
)


def format_to_teach(tokens: set[str]) -> CallFormat:
    """For a template that knows no tools. Its model may still have been trained on calls."""
    if _MISTRAL_CALLS.opening not in tokens:
        return HERMES_CALLS
    return _MISTRAL_CALLS if MISTRAL_ARGUMENTS in tokens else _MISTRAL_LIST


@dataclass(frozen=True)
class Calls:
    """The tool calls that an answer may hold."""

    format: CallFormat
    functions: list[Function]
    required: bool
    several: bool
