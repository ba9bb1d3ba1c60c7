"""The bodies of the completion, tokenizer and administration routes."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from dynamo_mm.server.schema.base import (
    BY_FIRST_ITEM,
    ID_LISTS,
    IDS,
    ONE,
    SEVERAL,
    Body,
    Items,
    Label,
    TokenId,
)
from dynamo_mm.server.schema.chat import MAX_MESSAGES, ChatPrompt, Message
from dynamo_mm.server.schema.options import GenerationOptions, ModelRequest, TopLogprobs

WorkerCount = Annotated[int, Field(ge=0, le=10_000, strict=True)]


class CompletionRequest(GenerationOptions):
    prompt: Annotated[
        Annotated[str, ONE]
        | Annotated[Items[str], SEVERAL]
        | Annotated[Items[TokenId], IDS]
        | Annotated[Items[Items[TokenId]], ID_LISTS],
        BY_FIRST_ITEM,
    ]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None  # 0 only with echo
    add_special_tokens: bool = True
    suffix: Literal[""] = ""


class TokenizeRequest(ChatPrompt, ModelRequest):
    """Takes either `prompt` or `messages`."""

    messages: Items[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[TokenId]


class ScaleRequest(Body):
    model: Label | None = None
    aggregated: WorkerCount | None = None
    encode: WorkerCount | None = None
    prefill: WorkerCount | None = None
    decode: WorkerCount | None = None


class UnloadAdapterRequest(Body):
    lora_name: Label
    lora_int_id: int | None = None  # vLLM's own number for it


class LoadAdapterRequest(Body):
    lora_name: Label
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False  # replace an adapter of that name
    model: Label | None = None  # its parent


class ModelSettings(Body):
    """Any of `serve`'s flags that belong to one model, as in a file of several models."""

    model_config = ConfigDict(extra="allow")
    model: Annotated[str, Field(min_length=1, max_length=4096)]
