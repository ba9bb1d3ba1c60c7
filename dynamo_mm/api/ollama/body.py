"""The bodies of Ollama's `/api/chat`, `/api/generate`, `/api/embed` and `/api/embeddings`."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from dynamo_mm.api.common.parts import MAX_MESSAGES, MAX_TOOLS, FunctionDefinition, media_part
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.media.uploads import is_file_id
from dynamo_mm.serving.ask import (
    Call,
    Chat,
    Constraint,
    Function,
    Parts,
    RawPrompts,
    TextAsk,
    Tools,
    Utterance,
    VectorAsk,
)
from dynamo_mm.serving.body import Body, Items, Label, validate
from dynamo_mm.serving.options import (
    ModelRequest,
    PoolingOptions,
    PromptOptions,
    SamplingOptions,
    TopLogprobs,
)
from dynamo_mm.serving.service import Service

_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # Ollama's
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS)})")
_HISTORY = TypeAdapter(Items[tuple[str, str]])


def _seconds(given: Any) -> Any:
    """Go writes a duration as in 1h30m."""
    if not (isinstance(given, str) and len(given) < 64 and _SPAN.search(given)):
        return given
    if _SPAN.sub("", given) not in ("", "+", "-"):
        raise ValueError("Give seconds, or a duration as in 5m or 1h30m")
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in _SPAN.findall(given))
    return -seconds if given.startswith("-") else seconds


class OllamaRequest(ModelRequest):
    keep_alive: Annotated[float, BeforeValidator(_seconds)] | None = None

    @property
    def keep_seconds(self) -> float | None:
        return math.inf if self.keep_alive and self.keep_alive < 0 else self.keep_alive


class RunnerOptions(Body):
    """Those that size Ollama's own runner, such as `num_ctx`, are ignored."""

    num_predict: int = Field(default=-1, lt=2**31)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float = Field(default=1, ge=1)
    repeat_penalty: Annotated[float, Field(ge=0, le=100)] | None = None
    repeat_last_n: int = -1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int = -1
    stop: str | Items[str] = Field(default_factory=list)

    def sampling(self, service: Service) -> SamplingOptions:
        """A model's own defaults come before Ollama's, as a Modelfile's do."""
        usual = {k: v for k, v in _USUAL_SAMPLING.items() if k not in service.facts.sampling}
        given = self.model_dump(include=set(SamplingOptions.model_fields), exclude_none=True)
        is_off = 0 in (self.repeat_penalty, self.repeat_last_n)
        given["repetition_penalty"] = 1 if is_off else self.repeat_penalty
        given["seed"] = None if self.seed == -1 else self.seed
        given["stop"] = [*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)]
        return validate(SamplingOptions, usual | given)


class OllamaTextRequest(OllamaRequest, PromptOptions):
    stream: bool = True
    options: RunnerOptions = Field(default_factory=RunnerOptions)
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def _ask(self, service: Service, prompt: Chat | RawPrompts) -> TextAsk:
        schema = {"type": "object"} if self.format == "json" else self.format
        return TextAsk(
            prompt,
            self.options.sampling(service),
            self.options.num_predict if self.options.num_predict > 0 else None,
            up_to_context=True,
            drops_oldest=self.truncate,
            constraint=Constraint("format", "json", schema) if schema != "" else None,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _effort(self, service: Service) -> str | None:
        if self.think and not (service.prompts.reasons or service.prompts.takes_effort):
            # Clients look for these words, and then ask again without it.
            raise RequestError(f'"{self.model}" does not support thinking', param="think")
        if not service.prompts.takes_effort:
            return None  # one that always thinks has its thoughts left out instead
        if isinstance(self.think, bool):
            return "medium" if self.think else "none"
        return self.think


class OllamaFunction(Body):
    name: Label
    arguments: dict[str, Any] = Field(default_factory=dict)


class OllamaCall(Body):
    id: Label = ""
    function: OllamaFunction


class OllamaMessage(Body):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    images: Items[str] = Field(default_factory=list)
    thinking: str = ""
    tool_calls: Items[OllamaCall] = Field(default_factory=list)
    tool_name: Label = ""
    tool_call_id: Label = ""


class OllamaTool(Body):
    function: FunctionDefinition

    def read(self) -> Function:
        """From a Python function, the official client writes a union as "string, integer"."""
        properties = (self.function.parameters or {}).get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            if isinstance(schema, dict) and isinstance(kind := schema.get("type"), str):
                schema["type"] = kind.split(", ") if ", " in kind else kind
        return self.function.read()


class OllamaChatRequest(OllamaTextRequest):
    messages: Items[OllamaMessage] = Field(default_factory=list, max_length=MAX_MESSAGES)
    tools: Items[OllamaTool] = Field(default_factory=list, max_length=MAX_TOOLS)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def ask(self, service: Service) -> TextAsk:
        last, tools = self.messages[-1], Tools([tool.read() for tool in self.tools])
        continues = last.role == "assistant" and bool(last.content) and not last.tool_calls
        chat = Chat(list(self._messages()), self, tools, self._effort(service), continues)
        return self._ask(service, chat)

    def _messages(self) -> Iterator[Utterance]:
        """Calls and results mostly come without ids, and templates pair them by those."""
        unanswered: dict[str, Call] = {}
        for number, message in enumerate(self.messages):
            content = _content(message.content, message.images, f"messages[{number}].images")
            if message.role == "tool":
                calls = list(unanswered.values())
                named = [call for call in calls if call.name == message.tool_name] or calls
                call_id = message.tool_call_id or (named[0].id if named else None)
                call = unanswered.pop(call_id or "", None)
                name = message.tool_name or (call and call.name) or None
                yield Utterance("tool", content, name, call_id=call_id)
                continue
            calls = [
                Call(each.id or f"call_{number}_{at}", each.function.name, each.function.arguments)
                for at, each in enumerate(message.tool_calls if message.role == "assistant" else ())
            ]
            unanswered = {call.id: call for call in calls[:MAX_TOOLS]}
            yield Utterance(message.role, content, reasoning=message.thinking, calls=calls)


class OllamaGenerateRequest(OllamaTextRequest):
    unserved = {  # noqa: RUF012
        "suffix": "No model here fills in the middle. Write its tokens yourself, with raw.",
        "template": "Write the whole prompt yourself, with raw.",
    }

    prompt: str = ""
    system: str = ""
    images: Items[str] = Field(default_factory=list)
    raw: bool = False
    context: Items[Annotated[int, Field(ge=0)]] = Field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.images)

    def ask(self, service: Service) -> TextAsk:
        if self.raw:
            for name in filter(vars(self).get, ("system", "context", "images")):
                raise RequestError(f"raw cannot be combined with {name}.", param=name)
            return self._ask(service, RawPrompts([self.prompt], add_special_tokens=True))
        messages = [Utterance("system", self.system)] * bool(self.system)
        for question, answer in self._history():
            messages += [Utterance("user", question), Utterance("assistant", answer)]
        messages.append(Utterance("user", _content(self.prompt, self.images, "images")))
        return self._ask(service, Chat(messages, self, effort=self._effort(service)))

    def context_after(self, answer: str) -> bytes:
        """Clients only hand it back. Token ids would let a text pose as the template's own."""
        return _HISTORY.dump_json([*self._history(), (self.prompt, answer)])

    def _history(self) -> list[tuple[str, str]]:
        try:
            return _HISTORY.validate_json(bytes(self.context) or b"[]")
        except ValueError:
            message = "context must be that of an earlier reply of this server."
            raise RequestError(message, param="context") from None


def _source(data: str) -> str:
    return "data:;base64," + data if data and not is_file_id(data) else data


def _content(text: str, images: list[str], param: str) -> Parts:
    """Images take the places of the text's marks, and those without one go first."""
    if not images:
        return text
    pictures = [
        media_part("image_url", _source(data), f"{param}[{index}]")
        for index, data in enumerate(images)
    ]
    first, *rest = text.split("[img]", len(images))
    parts: list[str | MediaPart] = [*pictures[len(rest) :], first]
    for picture, after in zip(pictures, rest, strict=False):
        parts += [picture, after]
    return [part for part in parts if part != ""]


class OllamaEmbedRequest(OllamaRequest, PoolingOptions):
    input: str | Annotated[Items[str], Field(max_length=16_384)] = ""
    truncate: bool = True
    dimensions: int = Field(0, ge=0, lt=2**31)

    @property
    def is_empty(self) -> bool:
        return not self.input

    def ask(self, service: Service) -> VectorAsk:
        if isinstance(self.input, str):
            inputs = {"input": self.input}
        else:
            inputs = {f"input[{index}]": text for index, text in enumerate(self.input)}
        return VectorAsk(inputs, self, None, self.dimensions or None, None, {})


class OldEmbedRequest(OllamaRequest, PoolingOptions):
    prompt: str = ""

    @property
    def is_empty(self) -> bool:
        return not self.prompt

    def ask(self, service: Service) -> VectorAsk:
        return VectorAsk({"prompt": self.prompt}, self, None, None, None, {})
