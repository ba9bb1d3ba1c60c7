"""Shared parts of replies, for `/openapi.json`. The replies themselves are plain JSON."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Reply(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Fault(Reply):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Reply):
    error: Fault


class Usage(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[str, int]


class WorkerIds(Reply):
    prefill_worker_id: str | None
    decode_worker_id: str | None
    encode_worker_ids: list[str]


class Extension(Reply):
    worker_id: WorkerIds | None = None
    timing: dict[str, float] | None = None


class Generated(Reply):
    id: str
    model: str
    nvext: Extension | None = None


class RankedLogprob(Reply):
    logprob: float
    rank: int
    decoded_token: str


class AboutPrompt(Reply):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedLogprob] | None] | None = None
