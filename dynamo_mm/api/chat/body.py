"""The body of `POST /v1/chat/completions`."""

from typing import Literal

from dynamo_mm.api.common.messages import ChatPrompt, TextPart
from dynamo_mm.api.common.options import GenerationOptions
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.ask import TextAsk
from dynamo_mm.serving.body import Body, Items, refused
from dynamo_mm.serving.options import TokenCount, TopLogprobs
from dynamo_mm.serving.service import Service


class Prediction(Body):
    content: str | Items[TextPart]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class ChatRequest(ChatPrompt, GenerationOptions):
    unserved = refused("audio echo web_search_options")

    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] | None = None
    prediction: Prediction | None = None

    def ask(self, service: Service) -> TextAsk:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return TextAsk(
            self.chat(several_calls=self.parallel_tool_calls),
            self,
            self.max_completion_tokens or self.max_tokens,
            choices=self.n,
            constraint=self.constraint(),
            prediction=self.prediction.text if self.prediction else "",
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            keeps_prompts=self.return_token_ids,
        )
