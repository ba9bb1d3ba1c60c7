"""The body of Anthropic's `/v1/messages`."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from dynamo_mm.api.common.options import Effort, NamedSchema
from dynamo_mm.api.common.parts import (
    MAX_MESSAGES,
    MAX_TOOLS,
    FileId,
    FunctionName,
    HostedTool,
    media_part,
)
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.serving.ask import Call, Chat, Function, Parts, TextAsk, Tools, Utterance
from dynamo_mm.serving.body import Body, Items, Label, refused
from dynamo_mm.serving.options import PromptOptions, SamplingOptions, StopString
from dynamo_mm.serving.service import Service

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# The client would run these, but only Anthropic's models know how to call them.
_BUILT_IN = ("bash_", "browser_", "computer_", "memory_", "text_editor_")


class TextBlock(Body):
    type: Literal["text"]
    text: str


class DataSource(Body):
    type: Literal["base64"]
    data: Annotated[str, Field(min_length=1)]

    @property
    def url(self) -> str:
        return "data:;base64," + self.data


class LinkSource(Body):
    type: Literal["url"]
    url: str


class UploadSource(Body):
    type: Literal["file"]
    file_id: FileId

    @property
    def url(self) -> str:
        return self.file_id


class TextSource(Body):
    type: Literal["text"]
    data: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[DataSource | LinkSource | UploadSource, Field(discriminator="type")]


class BlocksSource(Body):
    type: Literal["content"]
    content: str | Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]]


class DocumentBlock(Body):
    type: Literal["document"]
    source: Annotated[
        DataSource | LinkSource | UploadSource | TextSource | BlocksSource,
        Field(discriminator="type"),
    ]
    title: str = ""
    context: str = ""
    citations: dict[Literal["enabled"], Literal[False]] | None = None


class SearchResultBlock(Body):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[TextBlock]


class ToolReferenceBlock(Body):
    type: Literal["tool_reference"]
    tool_name: Label


_Content = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ForeignBlock(BaseModel):
    """What only Anthropic's servers could read or have done. Their assistant told the outcome."""

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
        "mcp_tool_use",
        "mcp_tool_result",
    ]


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: Label = ""
    name: Label
    input: dict[str, Any]


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: Label
    content: str | Items[Annotated[_Content, Field(discriminator="type")]] = ""
    is_error: bool = False


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = Field(default_factory=list)
    strict: bool | None = None
    defer_loading: bool = False

    def read(self) -> Function:
        examples = (
            f"Example input: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples
        )
        about = "\n".join(filter(None, [self.description, *examples])) or self.description
        return Function(self.name, about, self.input_schema, self.strict)


def _tool_type(tool: Any) -> str | None:
    kind = tool.get("type") if isinstance(tool, dict) and "input_schema" not in tool else None
    if kind in (None, "custom", "function"):
        return "<custom>"
    return None if str(kind).startswith(_BUILT_IN) else "<hosted>"


_Tool = Annotated[
    Annotated[CustomTool, Tag("<custom>")] | Annotated[HostedTool, Tag("<hosted>")],
    Discriminator(
        _tool_type,
        custom_error_type="unserved",
        custom_error_message="Only Anthropic's models know this tool, so give its input_schema.",
    ),
]


class ChangedTool(Body):
    name: Label = ""
    definition: _Tool | None = None


class ToolChangeBlock(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


Block = Annotated[
    _Content | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock | ForeignBlock,
    Field(discriminator="type"),
]


class AnthropicTurn(Body):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]
    clear_at: Label = "never"


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Body):
    type: Label
    display: Label = "summarized"


class OutputFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(Body):
    effort: Effort = "medium"
    format: OutputFormat | None = None


class MessagesRequest(SamplingOptions, PromptOptions):
    unserved = refused("mcp_servers container compaction thread")
    lookalikes = frozenset({"speed"})

    messages: Items[AnthropicTurn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Items[TextBlock] = ""
    tools: Items[_Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None  # 0 fills the prefix cache
    stop_sequences: Items[StopString] = Field(default_factory=list, max_length=64)

    def ask(self, service: Service) -> TextAsk:
        schema = self.output_config.format
        return TextAsk(
            self.chat(service),
            self.model_copy(update={"stop": self.stop_sequences or self.stop}),
            self.max_tokens,
            # Clients must send max_tokens, and send what Anthropic's own models could write.
            up_to_context=True,
            constraint=schema.constraint("output_config.format") if schema else None,
        )

    def chat(self, service: Service) -> Chat:
        messages = list(self._messages())
        if not messages:
            raise RequestError("No message has any content.", param="messages")
        continues = messages[-1].role == "assistant" and bool(messages[-1].content)
        return Chat(messages, self, self._tools(), self._effort(service), continues)

    def _effort(self, service: Service) -> str | None:
        kind = self.thinking and self.thinking.type
        if service.prompts.takes_effort:
            is_off = kind in (None, "disabled", "between_tools")  # no template thinks only there
            return "none" if is_off else self.output_config.effort
        if kind == "disabled" and service.prompts.reasons:
            raise RequestError("thinking cannot be disabled for this model.", param="thinking")
        return None

    def _functions(self) -> list[Function]:
        """A deferred tool is shown once the chat has named it, unless nothing could search."""
        tools = {tool.name: tool for tool in self.tools if isinstance(tool, CustomTool)}
        can_search = not all(tool.defer_loading for tool in tools.values()) and not any(
            tool.type.startswith("tool_search") for tool in self.tools
        )
        shown = {name: not (can_search and tool.defer_loading) for name, tool in tools.items()}
        added: dict[str, CustomTool] = {}
        for block in _all_blocks(self.messages):
            if isinstance(block, ToolReferenceBlock):
                shown[block.tool_name] = True
            elif isinstance(block, ToolChangeBlock):
                name, defined = block.tool.name, block.tool.definition
                if isinstance(defined, CustomTool):
                    name, added[defined.name] = defined.name, defined
                shown[name] = block.type == "tool_addition"
        shown[self.tool_choice.name or ""] = True
        declared = (t for t in self.tools if isinstance(t, CustomTool) and t.name not in added)
        return [tool.read() for tool in (*declared, *added.values()) if shown[tool.name]]

    def _tools(self) -> Tools:
        functions = self._functions()
        choice, several = self.tool_choice, not self.tool_choice.disable_parallel_tool_use
        if choice.type != "tool":
            return Tools(functions, "required" if choice.type == "any" else choice.type, several)
        if choice.name is None:
            raise RequestError("tool_choice of the type tool needs a name.", param="tool_choice")
        return Tools(functions, Function(choice.name), several)

    def _messages(self) -> Iterator[Utterance]:
        # Claude Code's first block changes with each request, which would defeat the prefix cache.
        texts = [self.system] if isinstance(self.system, str) else [b.text for b in self.system]
        if texts := list(filter(None, (_BILLING_LINE.sub("", text) for text in texts))):
            yield Utterance("system", texts[0] if len(texts) == 1 else texts)
        question = max((at for at, t in enumerate(self.messages) if t.role == "user"), default=0)
        shown = (
            (at, turn)
            for at, turn in enumerate(self.messages)
            if at >= question or turn.clear_at != "next_user_message"
        )
        # As at Anthropic, neighbouring turns of one role are one turn.
        for role, turns in groupby(shown, lambda each: each[1].role):
            placed = (_placed(turn.content, f"messages[{at}].content") for at, turn in turns)
            yield from _turn(
                role, {place: block for each in placed for place, block in each.items()}
            )


def _all_blocks(holders: Iterable[AnthropicTurn | ToolResultBlock]) -> Iterator[Block]:
    for holder in holders:
        for block in () if isinstance(holder.content, str) else holder.content:
            yield from _all_blocks([block]) if isinstance(block, ToolResultBlock) else [block]


def _placed(content: str | list[Any], param: str) -> dict[str, Block]:
    """The blocks, by their places in the request."""
    if isinstance(content, str):
        return {param: TextBlock(type="text", text=content)}
    return {f"{param}[{index}]": block for index, block in enumerate(content)}


def _turn(role: str, blocks: dict[str, Block]) -> Iterator[Utterance]:
    results = {at: block for at, block in blocks.items() if isinstance(block, ToolResultBlock)}
    calls = [Call(b.id, b.name, b.input) for b in blocks.values() if isinstance(b, ToolUseBlock)]
    thought = "".join(b.thinking for b in blocks.values() if isinstance(b, ThinkingBlock))
    if (results and role != "user") or ((calls or thought) and role != "assistant"):
        raise RequestError(
            "tool_result belongs in a user's message, and tool_use and thinking in an assistant's.",
            param="messages",
        )
    for place, result in results.items():
        content = _content(_placed(result.content, f"{place}.content"))
        if result.is_error:  # no template has a place for the mark
            content = "Error: " + content if isinstance(content, str) else ["Error: ", *content]
        yield Utterance("tool", content, call_id=result.tool_use_id)
    if (shown := _content(blocks)) != [] or not (results or role == "system"):
        yield Utterance(role, shown, reasoning=thought, calls=calls)


def _content(blocks: dict[str, Block]) -> Parts:
    parts = [part for place, block in blocks.items() for part in _parts(block, place)]
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def _parts(block: Block, place: str) -> Iterator[str | MediaPart]:
    if isinstance(block, TextBlock):
        yield block.text
    if isinstance(block, ToolReferenceBlock):
        yield f"The tool {block.tool_name} can now be called.\n"
    if isinstance(block, SearchResultBlock):
        yield "\n".join([block.title, block.source, *(each.text for each in block.content), ""])
    if isinstance(block, DocumentBlock):
        yield from (line + "\n" for line in (block.title, block.context) if line)
    if isinstance(block, ImageBlock | DocumentBlock):
        if isinstance(source := block.source, BlocksSource):
            for at, each in _placed(source.content, f"{place}.source.content").items():
                yield from _parts(each, at)
        elif isinstance(source, TextSource):
            yield source.data
        else:
            is_file = isinstance(block, DocumentBlock)
            yield media_part("image_url", source.url, place, is_file=is_file)
