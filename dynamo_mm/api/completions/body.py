"""The body of `POST /v1/completions`."""

from typing import Annotated, Any

from pydantic import Field

from dynamo_mm.api.common.options import GenerationOptions
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.ask import RawPrompts, TextAsk
from dynamo_mm.serving.body import (
    BY_FIRST_ITEM,
    ID_LISTS,
    IDS,
    ONE,
    SEVERAL,
    Items,
    TokenId,
    refused,
)
from dynamo_mm.serving.options import TopLogprobs
from dynamo_mm.serving.service import Service


class CompletionRequest(GenerationOptions):
    unserved = refused("suffix", "Write the model's own markers for filling in into the prompt.")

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

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return (
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        )

    def ask(self, service: Service) -> TextAsk:
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens can be 0 only with echo.", param="max_tokens")
        wanted = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return TextAsk(
            RawPrompts(self.prompts, self.add_special_tokens),
            self,
            self.max_tokens,
            choices=self.n,
            constraint=self.constraint(),
            logprobs=self.logprobs,
            prompt_logprobs=max((each for each in wanted if each is not None), default=None),
            keeps_prompts=self.return_token_ids,
        )
