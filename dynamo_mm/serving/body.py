"""How every request body is read, and how its faults are worded."""

import re
from functools import partial
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from dynamo_mm.errors import RequestError

_T = TypeVar("_T")
_BodyT = TypeVar("_BodyT", bound="Body")

# Stopping at the first bad item keeps a long, wrong list cheap to refuse.
Items = Annotated[list[_T], Field(fail_fast=True)]
Label = Annotated[str, Field(max_length=1024)]
# Strict, because "2024" is a text.
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]


def _prompt_form(given: Any) -> str:
    if not isinstance(given, list):
        return "<one>"
    first = given[0] if given else None
    return {int: "<ids>", list: "<lists of ids>"}.get(type(first), "<several>")


# Texts or token ids. The first item says which, so a refusal blames the item that differs.
BY_FIRST_ITEM = Discriminator(_prompt_form)
ONE, SEVERAL, IDS, ID_LISTS = map(Tag, ("<one>", "<several>", "<ids>", "<lists of ids>"))

_HIGH_HALF, _LOW_HALF = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_HALF = re.compile(
    rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH_HALF, _LOW_HALF, _LOW_HALF, _HIGH_HALF), re.IGNORECASE
)


class Body(BaseModel):
    """Unknown fields are refused, and null stands for a field that was left out.

    A number may come in quotes, but true and false are no numbers.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return handler(data)
        if None in data.values():
            data = {name: value for name, value in data.items() if value is not None}
        body = handler(data)
        for name, value in data.items():
            if type(value) is bool and type(body.__dict__.get(name)) in (int, float):
                raise ValidationError.from_exception_data(
                    cls.__name__, [{"type": "float_type", "loc": (name,), "input": value}]
                )
        return body


class Labelled(Body):
    """A message, a part or a tool, with the labels that clients put on it. No model sees them."""

    id: Label | None = Field(default=None, exclude=True)
    cache_control: dict[str, Any] | None = Field(default=None, exclude=True)
    prompt_cache_breakpoint: dict[str, Any] | None = Field(default=None, exclude=True)


def load_json(raw: bytes | bytearray) -> Any:
    """Half a surrogate pair, which JavaScript writes for a cut emoji, becomes U+FFFD."""
    load = partial(from_json, allow_inf_nan=False, cache_strings="keys")
    try:
        return load(raw)
    except ValueError:
        # With escaped backslashes out of the way, every other one starts an escape.
        mended, count = _LONE_HALF.subn(rb"\\ufffd", raw.replace(b"\\\\", b"\\u005c"))
        if not count:
            raise
    return load(mended)


def parse(kind: type[_BodyT], raw: bytes | bytearray) -> _BodyT:
    try:
        data = load_json(raw)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    return validate(kind, data)


def validate(kind: type[_BodyT], data: Any) -> _BodyT:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise _explain(error, data) from None


def _explain(error: ValidationError, data: Any) -> RequestError:
    # A union reports once for each member. The member that got furthest is the one meant.
    faults = error.errors(include_url=False, include_input=False, include_context=False)[:32]
    located = [(_path(fault["loc"], data, fault["type"] == "missing"), fault) for fault in faults]
    path, fault = max(
        located, key=lambda pair: (len(pair[0]), not pair[1]["type"].endswith("_type"))
    )
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path)[1:]
    if fault["type"] == "extra_forbidden":
        return RequestError(f"{param} is not supported.", param=param)
    if fault["type"] == "model_type":
        return RequestError(f"{param or 'The body'} must be a JSON object.", param=param or None)
    reason = fault["msg"].removeprefix("Value error, ")[:300]
    return RequestError(f"{param}: {reason}." if param else f"{reason}.", param=param or None)


def _path(location: tuple[int | str, ...], data: Any, missing: bool) -> list[int | str]:
    """Keep the steps that lead through the client's JSON, without pydantic's union labels."""
    path: list[int | str] = []
    labelled = None
    for step in location[:-1] if missing else location:
        if isinstance(data, dict) and data is not labelled and step == data.get("type"):
            labelled = data
        elif step in data if isinstance(data, dict) else _is_index(step, data):
            path.append(step)
            data = data[step]
    return [*path, location[-1]] if missing else path


def _is_index(step: int | str, data: Any) -> bool:
    return isinstance(data, list) and isinstance(step, int)
