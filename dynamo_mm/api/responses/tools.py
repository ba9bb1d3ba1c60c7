"""The tools of `/v1/responses`. To a model, every one that its client runs is a function."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from dynamo_mm.api.common.parts import MAX_TOOLS, FunctionDefinition, FunctionName, HostedTool
from dynamo_mm.serving.ask import Function
from dynamo_mm.serving.body import Body, Items, load_json

SEARCH = "tool_search"
# The client would run these, but only OpenAI's models know how to call them.
_BUILT_IN = ("apply_patch", "computer", "computer_use_preview", "local_shell", "shell")
_BEFORE_TEXT = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|(?:\\u\w{4}){2})*+')


class OfferedTool(NamedTuple):
    function: Function
    item: dict[str, str]  # the fields that name a call of it


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(FunctionDefinition):
    type: Literal["function"]


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class FreeformTool(Body):
    """It takes one text, which the model writes as the argument `input`."""

    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    format: InputFormat | None = None

    def read(self) -> Function:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format and self.format.definition:
            text["description"] += f" It follows this grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Function(self.name, self.description, parameters)


class ToolNamespace(Body):
    type: Literal["namespace"]
    name: FunctionName
    description: str = ""
    tools: Items[Annotated[FunctionTool | FreeformTool, Field(discriminator="type")]]


class ToolSearch(Body):
    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: dict[str, Any] | None = None


def _tool_type(tool: Any) -> str:
    fields = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    kind = fields.get("type", "function")
    if kind == SEARCH:
        return SEARCH if fields.get("execution") == "client" else "hosted"
    if kind in ("function", "custom", "namespace", *_BUILT_IN):
        return kind
    return "function" if "parameters" in fields else "hosted"  # a slip is no reason to lose it


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[FreeformTool, Tag("custom")]
    | Annotated[ToolNamespace, Tag("namespace")]
    | Annotated[ToolSearch, Tag(SEARCH)]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(
        _tool_type,
        custom_error_type="unserved",
        custom_error_message="Only OpenAI's models know this tool, so describe it as a function.",
    ),
]
ToolList = Annotated[Items[AnyTool], Field(max_length=MAX_TOOLS)]


def offers(tools: Iterable[AnyTool], space: ToolNamespace | None = None) -> Iterator[OfferedTool]:
    for tool in tools:
        if isinstance(tool, ToolNamespace):
            yield from offers(tool.tools, tool)
        elif isinstance(tool, ToolSearch):
            item = {"type": "tool_search_call", "execution": "client"}
            yield OfferedTool(Function(SEARCH, tool.description, tool.parameters), item)
        elif not isinstance(tool, HostedTool):
            kind = "function_call" if tool.type == "function" else "custom_tool_call"
            function, item = tool.read(), {"type": kind, "name": tool.name}
            if space:
                item["namespace"] = space.name
                # What the namespace is for is said once, ahead of its first tool.
                texts = (space.description if tool is space.tools[0] else "", tool.description)
                about = "\n\n".join(filter(None, texts)) or None
                name = flat_name(space.name, tool.name)
                function = Function(name, about, function.parameters, function.strict)
            yield OfferedTool(function, item)


class FreeformInput:
    """Takes the pieces of `{"input": "..."}`, and gives those of its text."""

    def __init__(self) -> None:
        self._unread, self._has_begun = "", False

    def feed(self, piece: str) -> str:
        text = self._unread + piece
        if not self._has_begun and (opening := _BEFORE_TEXT.match(text)):
            text, self._has_begun = text[opening.end() :], True
        whole = self._has_begun and _WHOLE_CHARACTERS.match(text)
        self._unread = text[whole.end() :] if whole else text
        return load_json(f'"{whole[0]}"'.encode()) if whole else ""
