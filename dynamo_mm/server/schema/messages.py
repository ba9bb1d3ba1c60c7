"""The body of Anthropic's `/v1/messages`, and the chat request that it stands for."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from dynamo_mm.errors import RequestError
from dynamo_mm.server.schema import chat
from dynamo_mm.server.schema.base import Body, Items, Label, Labelled
from dynamo_mm.server.schema.options import (
    NamedSchema,
    PromptOptions,
    SamplingOptions,
    SchemaFormat,
    StopString,
    TokenCount,
)


class TextBlock(Labelled):
    type: Literal["text"]
    text: str
    citations: chat.Empty | None = None
    parsed_output: Any = None  # the official client adds this to the blocks that it returns


class DataSource(Body):
    type: Literal["base64"]
    media_type: Label = ""  # the content tells
    data: Annotated[str, Field(min_length=1)]

    @property
    def url(self) -> str:
        return "data:;base64," + self.data


class LinkSource(Body):
    type: Literal["url"]
    url: str


class TextSource(Body):
    type: Literal["text"]
    media_type: Label = ""
    data: str


class ImageBlock(Labelled):
    type: Literal["image"]
    source: Annotated[DataSource | LinkSource, Field(discriminator="type")]


class DocumentBlock(Labelled):
    type: Literal["document"]
    source: Annotated[DataSource | LinkSource | TextSource, Field(discriminator="type")]
    title: str = ""
    context: str = ""
    citations: dict[Literal["enabled"], Literal[False]] | None = None


_Content = TextBlock | ImageBlock | DocumentBlock


class ThinkingBlock(Labelled):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class ToolUseBlock(Labelled):
    type: Literal["tool_use"]
    name: Label
    input: dict[str, Any]
    caller: dict[Literal["type"], Literal["direct"]] | None = None


class ToolResultBlock(Labelled):
    type: Literal["tool_result"]
    tool_use_id: Label
    content: str | Items[Annotated[_Content, Field(discriminator="type")]] = ""
    is_error: bool = False


Block = Annotated[
    _Content | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Labelled):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]


class CustomTool(Labelled):
    type: Literal["custom"] = "custom"
    name: chat.FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    eager_input_streaming: bool = True  # arguments always come as they are written


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: chat.FunctionName | None = None
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None  # a hint; max_tokens is the limit
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "medium"
    format: OutputFormat | None = None


class KeepThinking(Body):
    """The one edit of a context that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class MessagesRequest(SamplingOptions, PromptOptions):
    messages: Items[Turn] = Field(min_length=1, max_length=chat.MAX_MESSAGES)
    system: str | Items[TextBlock] = ""
    tools: Items[CustomTool] = Field(default_factory=list, max_length=chat.MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    max_tokens: TokenCount | None = None
    stop_sequences: Items[StopString] = Field(default_factory=list, max_length=64)
    cache_control: dict[str, Any] | None = None
    context_management: dict[Literal["edits"], Items[KeepThinking]] | None = None
    metadata: dict[str, Any] | None = None
    service_tier: Label = "auto"
    inference_geo: Label | None = None
    speed: Label | None = None

    def as_chat(self, *, takes_effort: bool, reasons: bool) -> chat.ChatRequest:
        """The two say whether the model's thinking can be set, and whether it has any."""
        shared = {*SamplingOptions.model_fields, *PromptOptions.model_fields}
        fields = {name: getattr(self, name) for name in shared}
        fields["stop"] = self.stop_sequences or self.stop
        if schema := self.output_config.format:
            fields["response_format"] = SchemaFormat(type="json_schema", json_schema=schema)
        messages = list(self._messages())
        last = messages[-1]
        return chat.ChatRequest.model_construct(
            messages=messages,
            continue_final_message=last.role == "assistant" and bool(last.content),
            tools=list(map(_tool, self.tools)),
            tool_choice=self._tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            max_tokens=self.max_tokens,
            reasoning_effort=self._effort(takes_effort, reasons),
            **fields,
        )

    def _effort(self, takes_effort: bool, reasons: bool) -> str | None:
        kind = self.thinking and self.thinking.type
        if takes_effort:
            effort = self.output_config.effort.replace("max", "xhigh")
            return effort if kind in ("enabled", "adaptive") else "none"
        if kind == ("disabled" if reasons else "enabled"):
            raise RequestError(f"thinking cannot be {kind} for this model.", param="thinking")
        return None

    def _tool_choice(self) -> str | chat.NamedToolChoice:
        choice = self.tool_choice
        if choice.type != "tool":
            return "required" if choice.type == "any" else choice.type
        if choice.name is None:
            raise RequestError("tool_choice of the type tool needs a name.", param="tool_choice")
        function = chat.FunctionReference(name=choice.name)
        return chat.NamedToolChoice(type="function", function=function)

    def _messages(self) -> Iterator[chat.Message]:
        if self.system:
            yield chat.Message(role="system", content=_content(self.system))
        # As at Anthropic, neighbouring turns of one role are one turn.
        for role, turns in groupby(self.messages, lambda turn: turn.role):
            blocks: list[Block] = []
            for turn in turns:
                own = turn.content
                blocks += [TextBlock(type="text", text=own)] if isinstance(own, str) else own
            yield from _turn(role, blocks)


def _turn(role: Any, blocks: list[Block]) -> Iterator[chat.Message]:
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    uses = [block for block in blocks if isinstance(block, ToolUseBlock)]
    thought = "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    if (results and role != "user") or ((uses or thought) and role != "assistant"):
        raise RequestError(
            "tool_result belongs in a user's message, and tool_use and thinking in an assistant's.",
            param="messages",
        )
    for result in results:
        content = _content(result.content)
        if result.is_error:  # no template has a place for the mark
            mark = "Error: "
            content = mark + content if isinstance(content, str) else [_text(mark), *content]
        yield chat.Message(role="tool", content=content, tool_call_id=result.tool_use_id)
    shown = [block for block in blocks if isinstance(block, _Content)]
    if shown or not results:
        calls = list(map(_call, uses))
        yield chat.Message(
            role=role, content=_content(shown), tool_calls=calls, reasoning_content=thought
        )


def _content(blocks: str | list[TextBlock] | list[_Content]) -> str | list[chat.Part]:
    if isinstance(blocks, str):
        return blocks
    parts = [part for block in blocks for part in _parts(block)]
    return parts[0].text if len(parts) == 1 and isinstance(parts[0], chat.TextPart) else parts


def _parts(block: _Content) -> Iterator[chat.Part]:
    if isinstance(block, TextBlock):
        yield _text(block.text)
        return
    if isinstance(block, DocumentBlock):
        yield from (_text(line + "\n") for line in (block.title, block.context) if line)
    if isinstance(block.source, TextSource):
        yield _text(block.source.data)
    else:
        yield chat.ImagePart(type="image_url", image_url=block.source.url)


def _text(text: str) -> chat.TextPart:
    return chat.TextPart(type="text", text=text)


def _call(use: ToolUseBlock) -> chat.ToolCall:
    function = chat.CalledFunction(name=use.name, arguments=json.dumps(use.input))
    return chat.ToolCall(id=use.id or "", function=function)


def _tool(tool: CustomTool) -> chat.Tool:
    fields = tool.model_dump(include={"name", "description", "strict"})
    function = chat.Function(**fields, parameters=tool.input_schema)
    return chat.Tool(type="function", function=function)
