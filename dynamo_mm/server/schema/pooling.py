"""The bodies of `/v1/embeddings`, `/v1/rerank` and `/score`, and their replies."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from dynamo_mm.server.schema import chat
from dynamo_mm.server.schema.base import (
    BY_FIRST_ITEM,
    ID_LISTS,
    IDS,
    ONE,
    SEVERAL,
    Items,
    Label,
    Labelled,
    TokenId,
)
from dynamo_mm.server.schema.options import ModelRequest, PromptOptions, TokenCount
from dynamo_mm.server.schema.replies import Reply

MAX_INPUTS = 16_384


class Mixed(Labelled):
    """Jina's `text` and `image`, or vLLM's parts."""

    text: str | None = None
    image: str | None = None
    content: Items[chat.Part] = Field(default_factory=list)

    @property
    def parts(self) -> list[chat.Part]:
        parts = list(self.content)
        if self.image:
            parts.append(chat.ImagePart(type="image_url", image_url=self.image))
        if self.text is not None:
            parts.append(chat.TextPart(type="text", text=self.text))
        return parts


Input = str | Mixed
Inputs = Annotated[Items[Input], Field(min_length=1, max_length=MAX_INPUTS)]
_Embedded = Annotated[
    Annotated[Input, ONE]
    | Annotated[Inputs, SEVERAL]
    | Annotated[Items[TokenId], IDS]
    | Annotated[Items[Items[TokenId]], Field(max_length=MAX_INPUTS), ID_LISTS],
    BY_FIRST_ITEM,
]


class PoolingOptions(ModelRequest, PromptOptions):
    truncate_prompt_tokens: TokenCount | Literal[-1] | None = None
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    prompt_name: Label | None = None
    instruction: str | None = None  # in place of a named prompt
    cache_salt: Label | None = None
    user: str | None = None


class EmbeddingsRequest(PoolingOptions):
    """Takes either `input` or `messages`."""

    input: _Embedded | None = None
    messages: Items[chat.Message] = Field(default_factory=list, max_length=chat.MAX_MESSAGES)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: TokenCount | None = None
    input_type: (
        Literal["query", "document", "passage", "search_query", "search_document"] | None
    ) = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class RerankRequest(PoolingOptions):
    query: Input
    documents: Inputs
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: TokenCount | None = None


class ScoreRequest(PoolingOptions):
    """One query for all documents, or one for each."""

    queries: Input | Inputs = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Input | Inputs = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )
    encoding_format: Literal["float"] = "float"


class Pooled(Reply):
    id: str
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Embedding(Reply):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Pooled):
    object: Literal["list"]
    data: list[Embedding]


class Ranked(Reply):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Ranking(Pooled):
    results: list[Ranked]


class Score(Reply):
    object: Literal["score"]
    index: int
    score: float


class ScoreList(Pooled):
    object: Literal["list"]
    data: list[Score]
