"""The body of `POST /v1/responses`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Discriminator, Field, Tag, field_validator

from dynamo_mm.api.common.options import Effort, NamedSchema, PlainFormat
from dynamo_mm.api.common.parts import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Detail,
    FileData,
    FileId,
    FunctionName,
    HostedTool,
    media_part,
)
from dynamo_mm.api.responses.tools import SEARCH, AnyTool, OfferedTool, ToolList, flat_name, offers
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.serving.ask import Call, Chat, Function, Parts, TextAsk, Tools, Utterance
from dynamo_mm.serving.body import Body, Items, Label, refused
from dynamo_mm.serving.options import PromptOptions, SamplingOptions, TokenCount, TopLogprobs

LOGPROBS = "message.output_text.logprobs"


class InputText(Body):
    type: Literal["input_text", "output_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class InputImage(Body):
    type: Literal["input_image"]
    image_url: str = ""
    file_id: FileId = ""
    detail: Detail = "auto"
    uuid: Label | None = None


class InputVideo(Body):
    type: Literal["input_video"]
    video_url: str = ""
    file_id: FileId = ""
    uuid: Label | None = None


class InputFile(FileData):
    type: Literal["input_file"]
    file_url: str = ""
    uuid: Label | None = None


InputPart = Annotated[InputText | InputImage | InputVideo | InputFile, Field(discriminator="type")]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[InputPart]


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: Label = ""
    name: Label = SEARCH
    namespace: Label | None = None
    arguments: str | dict[str, Any] = ""
    input: str | None = None  # of a custom tool

    def read(self) -> Call:
        arguments = self.arguments if self.input is None else {"input": self.input}
        return Call(self.call_id, flat_name(self.namespace, self.name), arguments)


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Label = ""
    output: str | Items[InputPart]


class ToolsItem(Body):
    """Offers more tools."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: Label = ""
    tools: ToolList


class ReasoningText(Body):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class ReasoningItem(Body):
    type: Literal["reasoning"]
    summary: Items[ReasoningText] = Field(default_factory=list)
    content: Items[ReasoningText] = Field(default_factory=list)


class ItemReference(Body):
    type: Literal["item_reference"] = "item_reference"
    id: Label


_ITEM_TAGS = {
    **dict.fromkeys(("function_call", "custom_tool_call", "tool_search_call"), "<call>"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "<output>"),
    **dict.fromkeys(("additional_tools", "tool_search_output"), "<tools>"),
    # What another provider's tools did. Its assistant has told the outcome.
    **dict.fromkeys(("web_search_call", "file_search_call", "code_interpreter_call"), "<hosted>"),
    **dict.fromkeys(("image_generation_call", "mcp_call", "mcp_list_tools"), "<hosted>"),
}


def _item_type(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    return _ITEM_TAGS.get(str(kind), str(kind))


_WholeItems = (
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("<call>")]
    | Annotated[CallOutputItem, Tag("<output>")]
    | Annotated[ToolsItem, Tag("<tools>")]
    | Annotated[HostedTool, Tag("<hosted>")]
    | Annotated[ReasoningItem, Tag("reasoning")]
)
_BY_TYPE = Discriminator(_item_type)
WholeItem = Annotated[_WholeItems, _BY_TYPE]
InputItem = Annotated[_WholeItems | Annotated[ItemReference, Tag("item_reference")], _BY_TYPE]


class NamedChoice(Body):
    type: Label
    name: FunctionName | None = None
    namespace: FunctionName | None = None

    def means(self, offer: OfferedTool) -> bool:
        if self.type == "namespace":
            return offer.item.get("namespace") == self.name
        is_named = offer.item.get("name") == self.name and self.type in ("function", "custom")
        return is_named and self.namespace in (None, offer.item.get("namespace"))


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice] = Field(max_length=MAX_TOOLS)


class FlatSchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[PlainFormat | FlatSchemaFormat, Field(discriminator="type")] | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None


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
    tools: ToolList = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | AllowedChoice | NamedChoice = "auto"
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

    @field_validator("tools")
    @classmethod
    def _without_hosted(cls, tools: list[AnyTool]) -> list[AnyTool]:
        return [tool for tool in tools if not isinstance(tool, HostedTool)]

    @property
    def has_logprobs(self) -> bool:
        return LOGPROBS in self.include or self.top_logprobs > 0

    def offers(self, items: Sequence[WholeItem]) -> list[OfferedTool]:
        """A search may find a tool more than once."""
        own = list(offers(self.tools))
        added = (tool for item in items if isinstance(item, ToolsItem) for tool in item.tools)
        found = {offer.function.name: offer for offer in offers(added)}
        for offer in own:
            found.pop(offer.function.name, None)
        if len(own) + len(found) > MAX_TOOLS:
            raise RequestError(f"There are over {MAX_TOOLS} tools.", param="tools")
        return [*own, *found.values()]

    def _tools(self, offered: list[OfferedTool]) -> Tools:
        given, several = self.tool_choice, self.parallel_tool_calls
        if isinstance(given, AllowedChoice):
            offered = [each for each in offered if any(c.means(each) for c in given.tools)]
            given = given.mode
        functions = [offer.function for offer in offered]
        if not isinstance(given, NamedChoice):
            return Tools(functions, given, several)
        named = next((offer.function for offer in offered if given.means(offer)), None)
        return Tools(functions, named or Function(given.name or given.type), several)

    def ask(self, items: Sequence[WholeItem], offered: list[OfferedTool]) -> TextAsk:
        """`items` are the whole conversation, with what was stored of it before the input."""
        form, tools = self.text.format, self._tools(offered)
        if not (messages := self._messages(items)):
            raise RequestError("The input has no message.", param="input")
        return TextAsk(
            Chat(messages, self, tools, self.reasoning.effort),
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
                messages.append(replace(caller, calls=(*caller.calls, item.read())))
            elif isinstance(item, CallOutputItem):
                output = _content(item.output, f"{place}.output")
                messages.append(Utterance("tool", output, call_id=item.call_id))
            elif isinstance(item, ToolsItem | HostedTool):
                if isinstance(item, ToolsItem) and item.type == "tool_search_output":
                    names = ", ".join(offer.function.name for offer in offers(item.tools))
                    found = f"Tools found: {names or 'none'}"
                    messages.append(Utterance("tool", found, call_id=item.call_id))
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
        return media_part("video_url", part.video_url or part.file_id, param, part.uuid)
    url = part.image_url if isinstance(part, InputImage) else part.url or part.file_url
    is_file = isinstance(part, InputFile)
    return media_part(
        "image_url", url or part.file_id, param, part.uuid, part.detail, is_file=is_file
    )
