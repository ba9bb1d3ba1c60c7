"""OpenAI's messages and tools, which vLLM also takes for tokenizing and embedding."""

from typing import Annotated, Any, Literal

from pydantic import Field

from dynamo_mm.api.common.options import Effort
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
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.serving.ask import Call, Chat, Function, Tools, Utterance
from dynamo_mm.serving.body import Body, Items, Label, Labelled
from dynamo_mm.serving.options import PromptOptions


class TextPart(Labelled):
    type: Literal["text"]
    text: str


class MediaLink(Body):
    url: str = ""


class ImageLink(MediaLink):
    detail: Detail = "auto"


class ImagePart(Labelled):
    type: Literal["image_url"]
    image_url: ImageLink | str = ""
    uuid: Label | None = None


class VideoPart(Labelled):
    type: Literal["video_url"]
    video_url: MediaLink | str = ""
    uuid: Label | None = None


class EmbedsPart(Labelled):
    type: Literal["image_embeds"]
    image_embeds: str | dict[str, str] = ""
    uuid: Label | None = None


class AudioPart(Labelled):
    type: Literal["audio_url"]
    audio_url: MediaLink | str = ""
    uuid: Label | None = None


class InputAudio(Body):
    data: str = ""
    format: Label = ""  # the content tells


class InputAudioPart(Labelled):
    type: Literal["input_audio"]
    input_audio: InputAudio = Field(default_factory=InputAudio)
    uuid: Label | None = None


class AudioEmbedsPart(Labelled):
    type: Literal["audio_embeds"]
    audio_embeds: str = ""
    uuid: Label | None = None


class FilePart(Labelled):
    type: Literal["file"]
    file: FileData = Field(default_factory=FileData)
    uuid: Label | None = None


_AudioParts = AudioPart | InputAudioPart | AudioEmbedsPart
Part = Annotated[
    TextPart | ImagePart | VideoPart | EmbedsPart | FilePart | _AudioParts,
    Field(discriminator="type"),
]


class CalledFunction(Body):
    name: Label
    arguments: str = ""
    parsed_arguments: Any = None  # the official client adds this to the messages that it returns


class ToolCall(Body):
    id: Label = ""
    cache_control: dict[str, Any] | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(Labelled):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: Label | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: Label | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    annotations: Empty | None = None
    parsed: Any = None  # as `parsed_arguments`
    provider_specific_fields: dict[str, Any] | None = None  # LiteLLM's, likewise


class Tool(Labelled):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionReference(Body):
    name: FunctionName


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionReference


class ChatPrompt(PromptOptions):
    """The fields that decide a chat's prompt tokens."""

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self, *, several_calls: bool = True) -> Chat:
        given = self.tool_choice
        choice = Function(given.function.name) if isinstance(given, NamedToolChoice) else given
        return Chat(
            read_messages(self.messages),
            self,
            Tools([tool.function.read() for tool in self.tools], choice, several_calls),
            self.reasoning_effort,
            self.continue_final_message,
            self.add_generation_prompt,
        )


def read_messages(messages: list[Message]) -> list[Utterance]:
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: Message, param: str) -> Utterance:
    role, content = message.role, message.content
    if role != "assistant" and content is None:
        raise RequestError(f"{param} has no content.", param=f"{param}.content")
    if role != "assistant" and message.tool_calls:
        raise RequestError("Only an assistant message has tool_calls.", param=f"{param}.tool_calls")
    return Utterance(
        role,
        read_parts(content, f"{param}.content") if isinstance(content, list) else content or "",
        message.name,
        message.reasoning_content or message.reasoning,
        [Call(each.id, each.function.name, each.function.arguments) for each in message.tool_calls],
        message.tool_call_id,
    )


def read_parts(parts: list[Part], param: str) -> list[str | MediaPart]:
    return [_part(part, f"{param}[{index}]") for index, part in enumerate(parts)]


def _part(part: Part, param: str) -> str | MediaPart:
    if isinstance(part, TextPart):
        return part.text
    value = getattr(part, part.type)
    source = value.url if isinstance(value, MediaLink | FileData) else value
    source = value.data if isinstance(value, InputAudio) else source
    detail = value.detail if isinstance(value, ImageLink) else "auto"
    kind = "image_url" if part.type == "file" else part.type  # which takes any kind of media
    return media_part(kind, source, param, part.uuid, detail)
