"""The bodies of `/v1/embeddings`, `/v1/rerank` and `/score`."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from dynamo_mm.api.common.messages import Message, Part, read_messages, read_parts
from dynamo_mm.api.common.parts import MAX_MESSAGES, media_part
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.ask import Chat, Parts, ScoreAsk, VectorAsk
from dynamo_mm.serving.body import (
    BY_FIRST_ITEM,
    ID_LISTS,
    IDS,
    ONE,
    SEVERAL,
    Body,
    Items,
    TokenId,
    refused,
)
from dynamo_mm.serving.options import PoolingOptions, TokenCount
from dynamo_mm.serving.service import Service

MAX_INPUTS = 16_384


class Mixed(Body):
    """Jina's `text` and `image`, or vLLM's parts."""

    unserved = refused("audio pdf video", "Send it as a part of content.")

    text: str | None = None
    image: str | None = None
    content: Items[Part] = Field(default_factory=list)


Input = str | Mixed
Inputs = Annotated[Items[Input], Field(min_length=1, max_length=MAX_INPUTS)]
_Embedded = Annotated[
    Annotated[Input, ONE]
    | Annotated[Inputs, SEVERAL]
    | Annotated[Items[TokenId], IDS]
    | Annotated[
        Items[Annotated[Items[TokenId], Field(min_length=1)]],
        Field(max_length=MAX_INPUTS),
        ID_LISTS,
    ],
    BY_FIRST_ITEM,
]


def _read(given: Any, param: str) -> Any:
    if not isinstance(given, Mixed):
        return given
    if not given.model_fields_set:
        raise RequestError(f"{param} needs text, image or content.", param=param)
    parts = read_parts(given.content, f"{param}.content")
    if given.image:
        parts.append(media_part("image_url", given.image, f"{param}.image"))
    return parts if given.text is None else [*parts, given.text]


def _read_all(given: Input | list[Input], param: str) -> list[Parts]:
    if not isinstance(given, list):
        return [_read(given, param)]
    return [_read(each, f"{param}[{index}]") for index, each in enumerate(given)]


class EmbeddingsRequest(PoolingOptions):
    """Takes either `input` or `messages`."""

    input: _Embedded | None = None
    messages: Items[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float", "float32"] = Field(
        "float", validation_alias=AliasChoices("embed_dtype", "output_dtype", "embedding_type")
    )
    dimensions: TokenCount | None = Field(
        None, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    input_type: (
        Literal["query", "document", "passage", "search_query", "search_document"] | None
    ) = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def ask(self, service: Service) -> VectorAsk:
        given: Any = self.input
        if (given is None) == (not self.messages):
            raise RequestError("Send either input or messages.", param="input")
        inputs: dict[str, Any] | Chat
        if given is None:
            inputs = Chat(read_messages(self.messages))
        elif isinstance(given, list) and not isinstance(given[0], int):
            inputs = {f"input[{i}]": each for i, each in enumerate(_read_all(given, "input"))}
        else:
            inputs = {"input": _read(given, "input")}
        role = self.input_type and ("query" if "query" in self.input_type else "document")
        for_template = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_defaults=True
        )
        return VectorAsk(inputs, self, role, self.dimensions, self.add_special_tokens, for_template)


class RerankRequest(PoolingOptions):
    query: Input
    documents: Inputs
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: TokenCount | None = None

    def ask(self, service: Service) -> ScoreAsk:
        sides = _read_all(self.query, "query"), _read_all(self.documents, "documents")
        return ScoreAsk(*sides, self, self.max_tokens_per_doc)


class CohereRerankRequest(RerankRequest):
    truncate: bool = Field(True, validation_alias=AliasChoices("truncate", "truncation"))


class ScoreRequest(PoolingOptions):
    """One query for all documents, or one for each."""

    queries: Input | Inputs = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Input | Inputs = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )
    encoding_format: Literal["float"] = "float"

    def ask(self, service: Service) -> ScoreAsk:
        queries, documents = (
            _read_all(self.queries, "queries"),
            _read_all(self.documents, "documents"),
        )
        if len(queries) not in (1, len(documents)):
            raise RequestError("Send one query, or one for each document.", param="queries")
        return ScoreAsk(queries, documents, self)
