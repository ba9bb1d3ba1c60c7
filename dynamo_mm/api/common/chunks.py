"""The chunks and the envelope that chat and plain completions have in common."""

from typing import Any

from dynamo_mm.api.common.logprobs import prompt_logprobs
from dynamo_mm.api.common.options import GenerationOptions
from dynamo_mm.api.http.endpoint import Writer
from dynamo_mm.api.http.wording import Text, dumps, long_event
from dynamo_mm.protocol.request import Scores
from dynamo_mm.serving.output.choice import Delta
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service

_INLINE_PROMPT_TOKENS = 32_768  # that a reply may repeat


class ChunkWriter(Writer):
    def __init__(
        self, service: Service, run: Run, options: GenerationOptions, kinds: tuple[str, str]
    ) -> None:
        """`kinds` are the `object` names of a whole reply and of a chunk."""
        self._run = run
        self._vocabulary = service.vocabulary
        self._extra_fields = options.nvext.extra_fields
        self._ends_with_usage = options.stream_options.include_usage
        self._always_has_usage = options.stream_options.continuous_usage_stats
        self._has_ids = options.return_token_ids
        self._prompt_alternatives = options.prompt_logprobs
        self._envelope = {
            "id": run.id,
            "object": kinds[options.stream],
            "created": run.created,
            "model": run.model,
        }
        self._head = f'data: {dumps(self._envelope)[:-1]},"choices":['

    def is_slow(self, deltas: list[Delta], /) -> bool:
        return super().is_slow(deltas) or self._run.prompt_tokens > _INLINE_PROMPT_TOKENS

    def _reply(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        extension = self._run.extension(self._extra_fields)
        return {**self._envelope, "choices": choices, "usage": self._run.usage(), **extension}

    def _about_prompt(self, choice: int) -> dict[str, Any]:
        """vLLM's fields. A stream has them in its first chunk."""
        fields: dict[str, Any] = {}
        if not self._run.keeps_prompts:
            return fields
        prompt, scores = self._run.prompt_of(choice)
        if self._has_ids:
            fields["prompt_token_ids"] = prompt.token_ids
        if (count := self._prompt_alternatives) is not None:
            assert isinstance(scores, Scores)
            fields["prompt_logprobs"] = prompt_logprobs(self._vocabulary, prompt, scores, count)
        return fields

    def _ids(self, deltas: list[Delta]) -> dict[str, Any]:
        return {"token_ids": (delta.token.token_id for delta in deltas)} if self._has_ids else {}

    def _by_choice(self, deltas: list[Delta]) -> list[list[Delta]]:
        groups: list[list[Delta]] = [[] for _ in self._run.choices]
        for delta in deltas:
            groups[delta.index].append(delta)
        return groups

    def _first_chunk(self, choice: dict[str, Any], **more: Any) -> Text:
        """It may tell of the prompt, at any length."""
        return long_event(self._chunk_fields(choice) | more)

    def _chunk(self, choice: dict[str, Any], *, last_of_batch: bool = False) -> str:
        chunk = self._chunk_fields(choice)
        if last_of_batch and self._run.finished and not self._ends_with_usage:
            chunk |= self._run.extension(self._extra_fields)
        return f"data: {dumps(chunk)}\n\n"

    def _chunk_fields(self, choice: dict[str, Any]) -> dict[str, Any]:
        usage = {"usage": self._run.usage()} if self._always_has_usage else {}
        return {**self._envelope, "choices": [choice], **usage}

    def closing(self) -> str:
        usage = f"data: {dumps(self._reply([]))}\n\n" if self._ends_with_usage else ""
        return usage + "data: [DONE]\n\n"
