"""The body of `POST /v1/responses`, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from dynamo_mm.server.schema import chat
from dynamo_mm.server.schema.base import Body, Items, Label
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


class InputText(Body):
    type: Literal["input_text", "output_text"]
    text: str
    # Clients send earlier output back as they got it.
    annotations: chat.Empty | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None


class InputImage(Body):
    type: Literal["input_image"]
    image_url: str = ""
    detail: chat.Detail = "auto"
    uuid: Label | None = None


class InputVideo(Body):
    type: Literal["input_video"]
    video_url: str = ""
    uuid: Label | None = None


InputPart = Annotated[InputText | InputImage | InputVideo, Field(discriminator="type")]


class Item(Body):
    id: Label | None = None
    status: Label | None = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[InputPart]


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


def _item_type(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_item_type),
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


class ResponsesRequest(SamplingOptions, PromptOptions, HostedOptions):
    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=chat.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Items[FunctionTool] = Field(default_factory=list, max_length=chat.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Items[Literal["message.output_text.logprobs"]] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def as_chat(self) -> chat.ChatRequest:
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
            messages=self._messages(),
            tools=[chat.Tool(type="function", function=function) for function in functions],
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            logprobs=LOGPROBS in self.include or self.top_logprobs > 0,
            top_logprobs=self.top_logprobs,
            **fields,
        )

    def _messages(self) -> list[chat.Message]:
        messages = []
        if self.instructions:
            messages.append(chat.Message(role="system", content=self.instructions))
        if isinstance(self.input, str):
            return [*messages, chat.Message(role="user", content=self.input)]
        for item in self.input:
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
    link = chat.ImageLink(url=part.image_url, detail=part.detail)
    return chat.ImagePart(type="image_url", image_url=link, uuid=part.uuid)
