"""OpenAI's messages and tools, which vLLM also takes for tokenizing and embedding."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from dynamo_mm.api.common.options import Effort
from dynamo_mm.api.common.parts import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Detail,
    FileData,
    FileId,
    FunctionDefinition,
    FunctionName,
    media_part,
)
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.serving.ask import Call, Chat, Function, Tools, Utterance
from dynamo_mm.serving.body import Body, Items, Label, refused
from dynamo_mm.serving.options import PromptOptions


class TextPart(Body):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class MediaLink(Body):
    url: str = ""
    file_id: FileId = ""


class ImageLink(MediaLink):
    detail: Detail = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageLink | str = ""
    uuid: Label | None = None


class VideoPart(Body):
    type: Literal["video_url"]
    video_url: MediaLink | str = ""
    uuid: Label | None = None


class EmbedsPart(Body):
    type: Literal["image_embeds"]
    image_embeds: str | dict[str, str] = ""
    uuid: Label | None = None


class AudioPart(Body):
    type: Literal["audio_url"]
    audio_url: MediaLink | str = ""
    uuid: Label | None = None


class InputAudio(Body):
    data: str = ""
    file_id: FileId = ""


class InputAudioPart(Body):
    type: Literal["input_audio"]
    input_audio: InputAudio = Field(default_factory=InputAudio)
    uuid: Label | None = None


class AudioEmbedsPart(Body):
    type: Literal["audio_embeds"]
    audio_embeds: str = ""
    uuid: Label | None = None


class FilePart(Body):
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


class ToolCall(Body):
    id: Label = ""
    function: CalledFunction


class Message(Body):
    unserved = refused("function_call", "Use tool_calls.") | refused(
        "audio images", "Send media as parts of the content."
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: Label | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: Label | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str = ""


class Tool(Body):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionReference(Body):
    name: FunctionName


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionReference


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedToolChoice]


class AllowedToolChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


_ToolChoice = Annotated[NamedToolChoice | AllowedToolChoice, Field(discriminator="type")]


class ChatPrompt(PromptOptions):
    """The fields that decide a chat's prompt tokens."""

    unserved = (
        refused("functions", "Use tools.")
        | refused("function_call", "Use tool_choice.")
        | refused("documents")
    )

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self, *, several_calls: bool = True) -> Chat:
        given, functions = self.tool_choice, [tool.function.read() for tool in self.tools]
        if isinstance(given, AllowedToolChoice):
            names = {tool.function.name for tool in given.allowed_tools.tools}
            given, functions = given.allowed_tools.mode, [f for f in functions if f.name in names]
        choice = Function(given.function.name) if isinstance(given, NamedToolChoice) else given
        return Chat(
            read_messages(self.messages),
            self,
            Tools(functions, choice, several_calls),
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
    text = content if isinstance(content, str) and content else message.refusal
    return Utterance(
        role,
        read_parts(content, f"{param}.content") if isinstance(content, list) else text,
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
    source = value.url or value.file_id if isinstance(value, MediaLink | FileData) else value
    source = value.data or value.file_id if isinstance(value, InputAudio) else source
    detail = value.detail if isinstance(value, ImageLink | FileData) else "auto"
    kind = "image_url" if part.type == "file" else part.type  # which takes any kind of media
    return media_part(kind, source, param, part.uuid, detail, is_file=part.type == "file")
