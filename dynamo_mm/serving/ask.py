"""A request in the product's own terms. Every API is read into one, which is never changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dynamo_mm.media.blob import Blob
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.serving.options import PoolingOptions, PromptOptions, SamplingOptions

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

Parts = str | Sequence[str | MediaPart]  # some templates write a string and a list differently


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str | Mapping[str, Any]  # a string is JSON, unless it was cut off


@dataclass(frozen=True)
class Utterance:
    """One message of a chat."""

    role: str  # system, developer, user, assistant or tool; or query and document, to rerank
    content: Parts = ""
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None  # that a tool answers


@dataclass(frozen=True)
class Function:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


@dataclass(frozen=True)
class Tools:
    functions: Sequence[Function] = ()
    choice: Literal["none", "auto", "required"] | Function = "auto"  # of which the name counts
    several: bool = True  # calls in one answer

    @property
    def offered(self) -> Sequence[Function]:
        return () if self.choice == "none" else self.functions


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Utterance]
    options: PromptOptions = field(default_factory=PromptOptions)
    tools: Tools = Tools()
    effort: str | None = None  # of reasoning, one of EFFORTS
    continues: bool = False  # the last message, in place of starting another
    opens_answer: bool | None = None  # by default, unless it continues


@dataclass(frozen=True)
class RawPrompts:
    """Each is answered on its own, with no template around it."""

    prompts: Sequence[str | list[int]]
    add_special_tokens: bool


@dataclass(frozen=True)
class Constraint:
    param: str
    kind: Literal["json", "regex", "choice"]
    value: Any


@dataclass(frozen=True)
class TextAsk:
    """Its events are `Delta`s."""

    prompt: Chat | RawPrompts
    sampling: SamplingOptions
    max_tokens: int | None  # 0 computes only the prompt
    up_to_context: bool = False  # more tokens than the context has left are then no fault
    drops_oldest: bool = False  # turns of a chat, to leave room for the answer; implies the above
    choices: int = 1  # for each prompt
    constraint: Constraint | None = None
    prediction: str = ""
    # How many alternatives each token has, if logprobs are wanted.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    keeps_prompts: bool = False  # for `Run.prompt_of`


@dataclass(frozen=True)
class SpeechAsk:
    """Its events are `Passage`s, and last `Heard`."""

    file: Blob
    task: str  # transcribe or translate
    language: str
    prompt: str
    temperature: float
    seed: int | None
    cache_salt: str | None
    times_words: bool
    rates_silence: bool  # each segment then has its `no_speech_prob`


@dataclass(frozen=True)
class VoiceAsk:
    """Its events are the samples of each clause, as int16."""

    clauses: Sequence[str]
    speaker: str
    speed: float
    rate: int


@dataclass(frozen=True)
class VectorAsk:
    """Its events are the vectors, in order."""

    inputs: Mapping[str, Parts | list[int]] | Chat  # by their places in the request
    options: PoolingOptions
    role: str | None  # query or document
    dimensions: int | None
    add_special_tokens: bool | None
    template_options: Mapping[str, bool]


@dataclass(frozen=True)
class ScoreAsk:
    """Its events are the documents' scores, in order."""

    queries: Sequence[Parts]  # one, or one for each document
    documents: Sequence[Parts]
    options: PoolingOptions
    document_tokens: int | None = None  # to which each is cut


Ask = TextAsk | SpeechAsk | VoiceAsk | VectorAsk | ScoreAsk
