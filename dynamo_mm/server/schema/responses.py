"""The body of `POST /v1/responses`, and the chat request that it stands for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from dynamo_mm.server.schema import chat
from dynamo_mm.server.schema.base import Body, Items, Label, Labelled
from dynamo_mm.server.schema.options import (
    HostedOptions,
    NamedSchema,
    PlainFormat,
    PromptOptions,
    SamplingOptions,
    SchemaFormat,
    TokenCount,
    TopLogprobs,
)

LOGPROBS = "message.output_text.logprobs"


class InputText(Labelled):
    type: Literal["input_text", "output_text"]
    text: str
    # Clients send earlier output back as they got it.
    annotations: chat.Empty | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None


class InputImage(Labelled):
    type: Literal["input_image"]
    image_url: str = ""
    detail: chat.Detail = "auto"
    uuid: Label | None = None


class InputVideo(Labelled):
    type: Literal["input_video"]
    video_url: str = ""
    uuid: Label | None = None


class InputFile(Labelled, chat.File):
    type: Literal["input_file"]
    file_url: str = ""
    detail: chat.Detail = "auto"
    uuid: Label | None = None


InputPart = Annotated[InputText | InputImage | InputVideo | InputFile, Field(discriminator="type")]


class Item(Labelled):
    status: Label | None = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[InputPart]
    phase: Label | None = None


class CallItem(Item):
    type: Literal["function_call"]
    call_id: Label
    name: Label
    arguments: str
    parsed_arguments: Any = None


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: Label
    output: str | Items[InputPart]


class ReasoningText(Body):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: Items[ReasoningText] = Field(default_factory=list)
    content: Items[ReasoningText] = Field(default_factory=list)
    encrypted_content: str | None = Field(None, exclude=True)  # another server's


class ItemReference(Body):
    type: Literal["item_reference"] = "item_reference"
    id: Label


def _item_type(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    return str(
        item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    )


_WholeItems = (
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
)
WholeItem = Annotated[_WholeItems, Discriminator(_item_type)]
InputItem = Annotated[
    _WholeItems | Annotated[ItemReference, Tag("item_reference")], Discriminator(_item_type)
]


class FunctionTool(chat.Function):
    type: Literal["function"]


class FunctionChoice(chat.FunctionReference):
    type: Literal["function"]


class FlatSchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[PlainFormat | FlatSchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Body):
    effort: chat.Effort | None = None
    # Reasoning always comes whole, so these are hints.
    summary: Label | None = None
    generate_summary: Label | None = None


class ResponsesRequest(SamplingOptions, PromptOptions, HostedOptions):
    input: str | Annotated[Items[InputItem], Field(max_length=chat.MAX_MESSAGES)] = Field(
        default_factory=list
    )
    previous_response_id: Label | None = None
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Items[FunctionTool] = Field(default_factory=list, max_length=chat.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Items[Label] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: Literal["disabled"] = "disabled"
    background: bool = False

    def as_chat(self, items: Sequence[WholeItem]) -> chat.ChatRequest:
        """`items` are the whole conversation, with what was stored of it."""
        shared = {*SamplingOptions.model_fields, *PromptOptions.model_fields}
        fields = {name: getattr(self, name) for name in shared}
        if isinstance(self.tool_choice, FunctionChoice):
            fields["tool_choice"] = chat.NamedToolChoice(type="function", function=self.tool_choice)
        else:
            fields["tool_choice"] = self.tool_choice
        if isinstance(self.text.format, FlatSchemaFormat):
            fields["response_format"] = SchemaFormat(
                type="json_schema", json_schema=self.text.format
            )
        else:
            fields["response_format"] = self.text.format
        functions = [chat.Function(**tool.model_dump(exclude={"type"})) for tool in self.tools]
        return chat.ChatRequest.model_construct(
            messages=self._messages(items),
            tools=[chat.Tool(type="function", function=function) for function in functions],
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            logprobs=LOGPROBS in self.include or self.top_logprobs > 0,
            top_logprobs=self.top_logprobs,
            **fields,
        )

    def _messages(self, items: Sequence[WholeItem]) -> list[chat.Message]:
        messages = []
        if self.instructions:
            messages.append(chat.Message(role="system", content=self.instructions))
        for item in items:
            last = messages[-1] if messages and messages[-1].role == "assistant" else None
            # One assistant turn arrives as up to three kinds of item: reasoning, text and calls.
            if isinstance(item, ReasoningItem):
                thought = "".join(part.text for part in item.content or item.summary)
                messages.append(chat.Message(role="assistant", reasoning_content=thought))
            elif isinstance(item, CallItem):
                if last is None:
                    messages.append(last := chat.Message(role="assistant"))
                function = chat.CalledFunction(name=item.name, arguments=item.arguments)
                last.tool_calls.append(chat.ToolCall(id=item.call_id, function=function))
            elif isinstance(item, CallOutputItem):
                output = _content(item.output)
                messages.append(
                    chat.Message(role="tool", content=output, tool_call_id=item.call_id)
                )
            elif item.role == "assistant" and last and last.content is None:
                last.content = _content(item.content)
            else:
                messages.append(chat.Message(role=item.role, content=_content(item.content)))
        return messages


def _content(content: str | list[InputPart]) -> str | list[chat.Part]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: InputPart) -> chat.Part:
    if isinstance(part, InputText):
        return chat.TextPart(type="text", text=part.text)
    if isinstance(part, InputVideo):
        return chat.VideoPart(type="video_url", video_url=part.video_url, uuid=part.uuid)
    url = part.image_url if isinstance(part, InputImage) else part.url or part.file_url
    link = chat.ImageLink(url=url, detail=part.detail)
    return chat.ImagePart(type="image_url", image_url=link, uuid=part.uuid)
