"""The options that OpenAI's generating routes have in common, with vLLM's additions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.ask import Constraint
from dynamo_mm.serving.body import Body, Items, Label, refused
from dynamo_mm.serving.options import SamplingOptions, TokenCount, TopLogprobs

MAX_CHOICES = 128

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Choices = Annotated[Items[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
_ANY_OBJECT = {"type": "object"}


class NamedSchema(Body):
    name: Label = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # every schema is enforced

    def constraint(self, param: str) -> Constraint:
        return Constraint(param, "json", self.definition)


class PlainFormat(Body):
    type: Literal["text", "json_object"]

    def constraint(self, param: str) -> Constraint | None:
        return Constraint(param, "json", _ANY_OBJECT) if self.type == "json_object" else None


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def constraint(self, param: str) -> Constraint:
        return self.json_schema.constraint(param)


class StructuredOutputs(Body):
    unserved = refused("grammar structural_tag whitespace_pattern")

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None


class GenerationOptions(SamplingOptions):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: TokenCount | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    best_of: Literal[1] = 1

    def constraint(self) -> Constraint | None:
        structured = self.structured_outputs or StructuredOutputs()
        any_object = _ANY_OBJECT if structured.json_object else None
        candidates = [
            self.response_format and self.response_format.constraint("response_format"),
            Constraint("guided_json", "json", self.guided_json),
            Constraint("guided_regex", "regex", self.guided_regex),
            Constraint("guided_choice", "choice", self.guided_choice),
            Constraint("structured_outputs.json", "json", structured.json_schema),
            Constraint("structured_outputs.json_object", "json", any_object),
            Constraint("structured_outputs.regex", "regex", structured.regex),
            Constraint("structured_outputs.choice", "choice", structured.choice),
        ]
        given = [each for each in candidates if each and each.value is not None]
        if len(given) > 1:
            first, second = given[0].param, given[1].param
            raise RequestError(f"{first} and {second} cannot be combined.", param=second)
        return given[0] if given else None
