"""The body of `POST /v1/responses`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from dynamo_mm.api.common.options import Effort, NamedSchema, PlainFormat
from dynamo_mm.api.common.parts import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Detail,
    Empty,
    FileData,
    FunctionDefinition,
    FunctionName,
    media_part,
)
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.serving.ask import Call, Chat, Function, Parts, TextAsk, Tools, Utterance
from dynamo_mm.serving.body import Body, Items, Label, refused
from dynamo_mm.serving.options import PromptOptions, SamplingOptions, TokenCount, TopLogprobs

LOGPROBS = "message.output_text.logprobs"


class InputText(Body):
    type: Literal["input_text", "output_text"]
    text: str
    # Clients send earlier output back as they got it.
    annotations: Empty | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None


class InputImage(Body):
    type: Literal["input_image"]
    image_url: str = ""
    detail: Detail = "auto"
    uuid: Label | None = None


class InputVideo(Body):
    type: Literal["input_video"]
    video_url: str = ""
    uuid: Label | None = None


class InputFile(FileData):
    type: Literal["input_file"]
    file_url: str = ""
    detail: Detail = "auto"
    uuid: Label | None = None


InputPart = Annotated[InputText | InputImage | InputVideo | InputFile, Field(discriminator="type")]


class Item(Body):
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


class FunctionTool(FunctionDefinition):
    type: Literal["function"]


class FunctionChoice(Body):
    type: Literal["function"]
    name: FunctionName


class FlatSchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[PlainFormat | FlatSchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Body):
    effort: Effort | None = None
    # Reasoning always comes whole, so these are hints.
    summary: Label | None = None
    generate_summary: Label | None = None


class ResponsesRequest(SamplingOptions, PromptOptions):
    unserved = refused("conversation", "Use previous_response_id.") | refused(
        "prompt", "This server keeps no prompts, so send input and instructions."
    )

    input: str | Annotated[Items[InputItem], Field(max_length=MAX_MESSAGES)] = Field(
        default_factory=list
    )
    previous_response_id: Label | None = None
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Items[FunctionTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Items[Label] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    background: bool = False
    store: bool | None = None
    # These are only sent back.
    metadata: dict[str, str] | None = None
    user: str | None = None

    @property
    def has_logprobs(self) -> bool:
        return LOGPROBS in self.include or self.top_logprobs > 0

    def ask(self, items: Sequence[WholeItem]) -> TextAsk:
        """`items` are the whole conversation, with what was stored of it before the input."""
        given, form = self.tool_choice, self.text.format
        choice = Function(given.name) if isinstance(given, FunctionChoice) else given
        tools = Tools([tool.read() for tool in self.tools], choice, self.parallel_tool_calls)
        return TextAsk(
            Chat(self._messages(items), self, tools, self.reasoning.effort),
            self,
            self.max_output_tokens,
            drops_oldest=self.truncation == "auto",
            constraint=form.constraint("text.format") if form else None,
            logprobs=self.top_logprobs if self.has_logprobs else None,
        )

    def _messages(self, items: Sequence[WholeItem]) -> list[Utterance]:
        messages = [Utterance("system", self.instructions)] if self.instructions else []
        own = 1 if isinstance(self.input, str) else len(self.input)
        for index, item in enumerate(items, own - len(items)):
            place = f"input[{index}]" if index >= 0 else "previous_response_id"
            last = messages[-1] if messages and messages[-1].role == "assistant" else None
            # One assistant turn arrives as up to three kinds of item: reasoning, text and calls.
            if isinstance(item, ReasoningItem):
                thought = "".join(part.text for part in item.content or item.summary)
                messages.append(Utterance("assistant", reasoning=thought))
            elif isinstance(item, CallItem):
                caller = messages.pop() if last else Utterance("assistant")
                call = Call(item.call_id, item.name, item.arguments)
                messages.append(replace(caller, calls=(*caller.calls, call)))
            elif isinstance(item, CallOutputItem):
                output = _content(item.output, f"{place}.output")
                messages.append(Utterance("tool", output, call_id=item.call_id))
            elif item.role == "assistant" and last and not last.content:
                messages[-1] = replace(last, content=_content(item.content, f"{place}.content"))
            else:
                messages.append(Utterance(item.role, _content(item.content, f"{place}.content")))
        return messages


def _content(content: str | list[InputPart], param: str) -> Parts:
    if isinstance(content, str):
        return content
    return [_part(part, f"{param}[{index}]") for index, part in enumerate(content)]


def _part(part: InputPart, param: str) -> str | MediaPart:
    if isinstance(part, InputText):
        return part.text
    if isinstance(part, InputVideo):
        return media_part("video_url", part.video_url, param, part.uuid)
    url = part.image_url if isinstance(part, InputImage) else part.url or part.file_url
    return media_part("image_url", url, param, part.uuid, part.detail)
