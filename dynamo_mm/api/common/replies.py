"""Shared parts of replies, for `/openapi.json`. The replies themselves are plain JSON."""

from pydantic import BaseModel, ConfigDict


class ReplySchema(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Fault(ReplySchema):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(ReplySchema):
    error: Fault


class Usage(ReplySchema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class WorkerIds(ReplySchema):
    prefill_worker_id: str | None
    decode_worker_id: str | None
    encode_worker_ids: list[str]


class Extension(ReplySchema):
    worker_id: WorkerIds | None = None
    timing: dict[str, float] | None = None


class Generated(ReplySchema):
    id: str
    model: str
    nvext: Extension | None = None


class RankedLogprob(ReplySchema):
    logprob: float
    rank: int
    decoded_token: str


class AboutPrompt(ReplySchema):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedLogprob] | None] | None = None
