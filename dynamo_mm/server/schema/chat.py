"""The body of `POST /v1/chat/completions`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from dynamo_mm.server.schema.base import Body, Items, Label, Labelled
from dynamo_mm.server.schema.options import (
    GenerationOptions,
    HostedOptions,
    PromptOptions,
    TokenCount,
    TopLogprobs,
)

MAX_MESSAGES = 10_000
MAX_TOOLS = 512

Detail = Literal["auto", "low", "high", "original"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
FunctionName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
Empty = Annotated[list[Any], Field(max_length=0)]


class TextPart(Labelled):
    type: Literal["text"]
    text: str


class Link(Body):
    url: str = ""


class ImageLink(Link):
    detail: Detail = "auto"


class ImagePart(Labelled):
    type: Literal["image_url"]
    image_url: ImageLink | str = ""
    uuid: Label | None = None


class VideoPart(Labelled):
    type: Literal["video_url"]
    video_url: Link | str = ""
    uuid: Label | None = None


class EmbedsPart(Labelled):
    type: Literal["image_embeds"]
    image_embeds: str | dict[str, str] = ""
    uuid: Label | None = None


class AudioPart(Labelled):
    type: Literal["audio_url"]
    audio_url: Link | str = ""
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


class File(Body):
    file_data: str = ""
    filename: Label = ""  # the content tells

    @property
    def url(self) -> str:
        """OpenAI's reference calls the data base64, and its guides send a data URL."""
        is_bare = self.file_data and ":" not in self.file_data[:8]
        return "data:;base64," + self.file_data if is_bare else self.file_data


class FilePart(Labelled):
    type: Literal["file"]
    file: File = Field(default_factory=File)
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


class Function(Labelled):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Labelled):
    type: Literal["function"]
    function: Function


class FunctionReference(Body):
    name: FunctionName


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionReference


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | Items[TextPart]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class ChatPrompt(PromptOptions):
    """The fields that decide a chat's prompt tokens."""

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools


class ChatRequest(ChatPrompt, GenerationOptions, HostedOptions):
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] = "medium"
    echo: Literal[False] = False
    prediction: Prediction | None = None
