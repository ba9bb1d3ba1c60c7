"""The body of Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from dynamo_mm.api.common.options import NamedSchema
from dynamo_mm.api.common.parts import MAX_MESSAGES, MAX_TOOLS, Empty, FunctionName, media_part
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.serving.ask import Call, Chat, Function, Parts, TextAsk, Tools, Utterance
from dynamo_mm.serving.body import Body, Items, Label, refused
from dynamo_mm.serving.options import PromptOptions, SamplingOptions, StopString, TokenCount
from dynamo_mm.serving.service import Service


class TextBlock(Body):
    type: Literal["text"]
    text: str
    citations: Empty | None = None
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


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[DataSource | LinkSource, Field(discriminator="type")]


class DocumentBlock(Body):
    type: Literal["document"]
    source: Annotated[DataSource | LinkSource | TextSource, Field(discriminator="type")]
    title: str = ""
    context: str = ""
    citations: dict[Literal["enabled"], Literal[False]] | None = None


_Content = TextBlock | ImageBlock | DocumentBlock


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: Label = ""
    name: Label
    input: dict[str, Any]
    caller: dict[Literal["type"], Literal["direct"]] | None = None


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: Label
    content: str | Items[Annotated[_Content, Field(discriminator="type")]] = ""
    is_error: bool = False


Block = Annotated[
    _Content | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class AnthropicTurn(Body):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    eager_input_streaming: bool = True  # arguments always come as they are written


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: FunctionName | None = None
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


class MessagesRequest(SamplingOptions, PromptOptions):
    unserved = refused("mcp_servers container compaction thread")
    lookalikes = frozenset({"speed"})

    messages: Items[AnthropicTurn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Items[TextBlock] = ""
    tools: Items[CustomTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    max_tokens: TokenCount | None = None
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
        continues = messages[-1].role == "assistant" and bool(messages[-1].content)
        return Chat(messages, self, self._tools(), self._effort(service), continues)

    def _effort(self, service: Service) -> str | None:
        kind = self.thinking and self.thinking.type
        if service.prompts.takes_effort:
            effort = self.output_config.effort.replace("max", "xhigh")
            return effort if kind in ("enabled", "adaptive") else "none"
        if kind == ("disabled" if service.prompts.reasons else "enabled"):
            raise RequestError(f"thinking cannot be {kind} for this model.", param="thinking")
        return None

    def _tools(self) -> Tools:
        functions = [Function(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        choice, several = self.tool_choice, not self.tool_choice.disable_parallel_tool_use
        if choice.type != "tool":
            return Tools(functions, "required" if choice.type == "any" else choice.type, several)
        if choice.name is None:
            raise RequestError("tool_choice of the type tool needs a name.", param="tool_choice")
        return Tools(functions, Function(choice.name), several)

    def _messages(self) -> Iterator[Utterance]:
        if self.system:
            yield Utterance("system", _content(_placed(self.system, "system")))
        # As at Anthropic, neighbouring turns of one role are one turn.
        for role, turns in groupby(enumerate(self.messages), lambda each: each[1].role):
            placed = (_placed(turn.content, f"messages[{at}].content") for at, turn in turns)
            yield from _turn(
                role, {place: block for each in placed for place, block in each.items()}
            )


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
    if (shown := _content(blocks)) != [] or not results:
        yield Utterance(role, shown, reasoning=thought, calls=calls)


def _content(blocks: dict[str, Block]) -> Parts:
    parts = [part for place, block in blocks.items() for part in _parts(block, place)]
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def _parts(block: Block, place: str) -> Iterator[str | MediaPart]:
    if isinstance(block, TextBlock):
        yield block.text
    if isinstance(block, DocumentBlock):
        yield from (line + "\n" for line in (block.title, block.context) if line)
    if isinstance(block, ImageBlock | DocumentBlock):
        source = block.source
        yield (
            source.data
            if isinstance(source, TextSource)
            else media_part("image_url", source.url, place)
        )
