"""What a client sends in a session: its settings, its items and its events."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from dynamo_mm.api.common.parts import FunctionDefinition
from dynamo_mm.media.turns import TurnRules
from dynamo_mm.media.voice import RATE
from dynamo_mm.serving.ask import Function, Tools
from dynamo_mm.serving.body import Body, Items, Label, refused, validate

Identifier = Annotated[str, Field(min_length=1, max_length=128)]
_Milliseconds = Annotated[int, Field(ge=0, le=10_000)]
_LAWS = {"audio/pcmu": "mulaw", "audio/pcma": "alaw"}


class SoundFormat(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[8000, 16000, 22050, 24000, 32000, 44100, 48000] = 24000

    @property
    def law(self) -> str | None:
        return _LAWS.get(self.type)

    @property
    def hertz(self) -> int:
        return 8000 if self.law else self.rate


class LiveTranscription(Body):
    lookalikes = frozenset({"languages"})

    model: Label | None = None
    language: Annotated[str, Field(max_length=64)] = ""
    prompt: Annotated[str, Field(max_length=16_384)] = ""
    keywords: Items[Label] = Field(default_factory=list, max_length=256)


class TurnDetection(Body):
    unserved = refused("idle_timeout_ms")

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(0.5, ge=0, le=1)
    prefix_padding_ms: _Milliseconds = 300
    silence_duration_ms: _Milliseconds = 500
    create_response: bool = True
    interrupt_response: bool = True

    def model_post_init(self, _: Any) -> None:
        self.type = "server_vad"  # which `session.updated` then tells the client

    @property
    def rules(self) -> TurnRules:
        lengths = self.prefix_padding_ms, self.silence_duration_ms
        return TurnRules(self.threshold, *(each * RATE // 1000 for each in lengths))


class SoundIn(Body):
    format: SoundFormat = Field(default_factory=SoundFormat)
    transcription: LiveTranscription | None = None
    turn_detection: TurnDetection | None = None


class SoundOut(Body):
    format: SoundFormat = Field(default_factory=SoundFormat)
    voice: Label = "default"
    speed: float = Field(default=1.0, ge=0.25, le=4)


class Sounds(Body):
    input: SoundIn = Field(default_factory=SoundIn)
    output: SoundOut = Field(default_factory=SoundOut)


class TokenLimits(Body):
    post_instructions: Annotated[int, Field(ge=1)] | None = None


class Retention(Body):
    type: Literal["retention_ratio"] = "retention_ratio"
    retention_ratio: float = Field(default=0.5, ge=0, le=1)
    token_limits: TokenLimits = Field(default_factory=TokenLimits)


class LiveTool(FunctionDefinition):
    type: Literal["function"] = "function"


class ForcedFunction(Body):
    type: Literal["function"]
    name: Label


class LiveSettings(Body):
    unserved = refused("prompt include") | refused(
        "modalities input_audio_format output_audio_format input_audio_transcription "
        "turn_detection voice max_response_output_tokens",
        "It belongs to the protocol's beta. Use the current session, with `audio`.",
    )

    type: Literal["realtime", "transcription"] = "realtime"
    model: Label | None = None
    instructions: Annotated[str, Field(max_length=1_000_000)] = ""
    tools: Items[LiveTool] = Field(default_factory=list, max_length=512)
    tool_choice: Literal["none", "auto", "required"] | ForcedFunction = "auto"
    parallel_tool_calls: bool = True
    output_modalities: Items[Literal["text", "audio"]] = Field(["text"], min_length=1, max_length=1)
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | Literal["inf"] = "inf"
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    audio: Sounds = Field(default_factory=Sounds)
    truncation: Literal["auto", "disabled"] | Retention = "auto"

    def changed(self, changes: dict[str, Any]) -> Self:
        """What is left out stays as it is, and null clears."""
        merged = (old := self.told()) | changes
        if isinstance(sides := changes.get("audio"), dict):
            merged["audio"] = old["audio"] | {
                name: old["audio"].get(name, {}) | side if isinstance(side, dict) else side
                for name, side in sides.items()
            }
        return validate(type(self), merged)

    def told(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)

    def offered(self) -> Tools:
        choice = self.tool_choice
        forced = choice if isinstance(choice, str) else Function(choice.name)
        return Tools([tool.read() for tool in self.tools], forced, self.parallel_tool_calls)


class LivePart(Body):
    type: Literal["input_text", "output_text", "text", "input_audio", "input_image", "output_audio"]
    text: str = ""
    audio: str = ""
    transcript: str | None = None
    image_url: str = ""
    detail: Literal["auto", "low", "high"] = "auto"


class LiveMessage(Body):
    type: Literal["message"]
    id: Identifier | None = None
    role: Literal["system", "user", "assistant"]
    content: Items[LivePart] = Field(min_length=1, max_length=256)


class LiveCall(Body):
    type: Literal["function_call"]
    id: Identifier | None = None
    call_id: Identifier
    name: Label
    arguments: str


class LiveCallOutput(Body):
    type: Literal["function_call_output"]
    id: Identifier | None = None
    call_id: Identifier
    output: str


class LiveReference(Body):
    type: Literal["item_reference"]
    id: Identifier


NewItem = LiveMessage | LiveCall | LiveCallOutput


class LiveEvent(Body):
    type: str
    event_id: Label | None = None


class SessionUpdate(LiveEvent):
    session: dict[str, Any]


class SoundAppend(LiveEvent):
    audio: str


class ItemCreate(LiveEvent):
    item: Annotated[NewItem, Field(discriminator="type")]
    previous_item_id: Identifier | None = None


class AboutItem(LiveEvent):
    item_id: Identifier


class ItemTruncate(AboutItem):
    content_index: Literal[0]
    audio_end_ms: Annotated[int, Field(ge=0)]


class ResponseWishes(Body):
    """Its other fields are those of the settings, for this response alone."""

    model_config = Body.model_config | {"extra": "allow"}

    conversation: Literal["auto", "none"] = "auto"
    input: Items[Annotated[NewItem | LiveReference, Field(discriminator="type")]] | None = None
    metadata: Annotated[dict[Label, Label], Field(max_length=16)] | None = None


class ResponseCreate(LiveEvent):
    response: ResponseWishes = Field(default_factory=ResponseWishes)


class ResponseCancel(LiveEvent):
    response_id: Identifier | None = None
