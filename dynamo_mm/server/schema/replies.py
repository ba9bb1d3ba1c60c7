"""The replies, as `/openapi.json` describes them. The routes write them as plain JSON."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from dynamo_mm.server.schema.chat import ToolCall


class Reply(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Fault(Reply):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Reply):
    error: Fault


class AnthropicError(Reply):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


class Status(Reply):
    status: Literal["live", "healthy", "unhealthy", "draining"]


class Usage(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[str, int]


class Route(Reply):
    prefill_worker_id: str | None
    decode_worker_id: str | None
    encode_worker_ids: list[str]


class Extension(Reply):
    worker_id: Route | None = None
    timing: dict[str, float] | None = None


class Generated(Reply):
    id: str
    model: str
    nvext: Extension | None = None


class Logprob(Reply):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(Logprob):
    top_logprobs: list[Logprob]


class RankedLogprob(Reply):
    logprob: float
    rank: int
    decoded_token: str


class AboutPrompt(Reply):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedLogprob] | None] | None = None


class AssistantMessage(Reply):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(Reply):
    index: int
    message: AssistantMessage
    logprobs: dict[Literal["content"], list[ChosenLogprob]] | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] | None = None


class ChatCompletion(Generated, AboutPrompt):
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage


class TextLogprobs(Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(AboutPrompt):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"]
    token_ids: list[int] | None = None


class Completion(Generated):
    object: Literal["text_completion"]
    created: int
    choices: list[TextChoice]
    usage: Usage


class OutputItem(Reply):
    id: str
    type: Literal["message", "reasoning", "function_call"]
    status: Literal["completed", "incomplete"]
    content: list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class ResponseUsage(Reply):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class Response(Generated):
    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    usage: ResponseUsage


class Deleted(Reply):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class AnthropicMessage(Generated):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[dict[str, Any]]
    stop_reason: Literal[
        "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: dict[str, int]


class InputTokens(Reply):
    input_tokens: int


class Tokens(Reply):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None = None


class Text(Reply):
    prompt: str


class Digest(Reply):
    digest: str


class ModelCard(Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    task: Literal["generate", "transcribe", "embed", "rerank"]
    parent: str | None = None  # of an adapter
    fingerprint: str | None = None  # of the weights and settings that its answers depend on
    page_format: str | None = None  # of an OCR model's answers
    page_edge: int | None = None  # the long side, in pixels, at which pages are drawn


class ModelList(Reply):
    object: Literal["list"]
    data: list[ModelCard]


class Worker(Reply):
    id: str
    model: str
    role: Literal["aggregated", "encode", "prefill", "decode"]
    state: Literal["starting", "ready", "unreachable", "draining", "dead"]
    node: str
    pid: int
    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks_total: int


class Workers(Reply):
    workers: list[Worker]
