"""How every request body is read, and how its faults are worded."""

import logging
import re
from collections.abc import Mapping, Set
from functools import cache, partial
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from dynamo_mm.errors import RequestError

_log = logging.getLogger(__name__)
_ignored: set[tuple[str, str]] = set()
_MOST_IGNORED = 256  # clients choose the names, so the log must have an end

# Media is one long string. A body of that size made of small values would take gigabytes.
_MOST_VALUES = 2_000_000
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'",[{'))
_SLICE_BYTES = 64 * 1024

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
    """Declares only the fields that are read. Clients add others with every release, so those
    are ignored, unless they are `unserved` or look like a slip for one of ours.

    Null stands for a field that was left out. A number may come in quotes, but true and false
    are no numbers.
    """

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    # These add to those of a class's bases.
    unserved: ClassVar[Mapping[str, str]] = {}  # would change the answer; each with its advice
    lookalikes: ClassVar[Set[str]] = frozenset()  # harmless, and no slips

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return handler(data)
        if None in data.values():
            data = {name: value for name, value in data.items() if value is not None}
        if "extra" not in cls.model_config and not data.keys() <= _names(cls).own:
            _screen(cls, data)
        body = handler(data)
        for name, value in data.items():
            if type(value) is bool and type(body.__dict__.get(name)) in (int, float):
                raise ValidationError.from_exception_data(
                    cls.__name__, [{"type": "float_type", "loc": (name,), "input": value}]
                )
        return body


def refused(names: str, advice: str = "") -> dict[str, str]:
    """For `Body.unserved`. Spaces part the names."""
    return dict.fromkeys(names.split(), advice)


class _Names(NamedTuple):
    own: Set[str]
    by_slip: Mapping[str, str]
    unserved: Mapping[str, str]
    lookalikes: Set[str]


@cache
def _names(kind: type[Body]) -> _Names:
    own: list[str] = []
    for name, field in kind.model_fields.items():
        alias = field.validation_alias or name
        own += map(str, alias.choices if isinstance(alias, AliasChoices) else [alias])
    bases = [base for base in reversed(kind.__mro__) if issubclass(base, Body)]
    return _Names(
        set(own),
        {slip: name for name in own for slip in _slips(name)} | {_slips(n)[0]: n for n in own},
        {name: advice for base in bases for name, advice in base.unserved.items()},
        {name for base in bases for name in base.lookalikes},
    )


def _slips(name: str) -> list[str]:
    """Two names share one of these if they differ by case, separators or one slip of a finger.

    Unlike a measure of likeness, this stays cheap for a body with a million unknown names.
    """
    plain = name.lower().replace("_", "").replace("-", "")
    places = range(len(plain) if 4 < len(plain) < 32 else 0)
    return [plain, *(plain[:place] + plain[place + 1 :] for place in places)]


def _screen(kind: type[Body], data: dict[str, Any]) -> None:
    names = _names(kind)
    for name, value in data.items():
        if name in names.own:
            continue
        advice = None
        if name in names.unserved:
            is_asked = value or value == {} or (value == 0 and name.endswith("_id"))
            advice = names.unserved[name] if is_asked else None
        elif name not in names.lookalikes:
            meant = next(filter(None, map(names.by_slip.get, _slips(name))), None)
            advice = f"Did you mean {meant}?" if meant and meant not in data else None
        if advice is not None:
            fault = PydanticCustomError("unserved", "{advice}", {"advice": advice})
            raise ValidationError.from_exception_data(
                kind.__name__, [{"type": fault, "loc": (name,), "input": value}]
            )
        note_ignored(kind.__name__, name)


def note_ignored(place: str, name: str) -> None:
    if len(_ignored) < _MOST_IGNORED and (key := (place, name[:80])) not in _ignored:
        _ignored.add(key)
        _log.info("Ignoring %a in requests (%s)", key[1], place)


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


def check_values(*texts: bytes | bytearray) -> None:
    """Before JSON is parsed. It counts the commas and brackets outside strings."""
    count = 0
    for raw in texts if sum(map(len, texts)) > _MOST_VALUES else ():
        escape, in_string = b"", False
        for start in range(0, len(raw), _SLICE_BYTES):
            text = (escape + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
            escape = b"\\" * text.endswith(b"\\")
            runs = text.replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION).split(b'"')
            count += sum(map(len, runs[in_string::2]))
            in_string ^= len(runs) % 2 == 0
            if count > _MOST_VALUES:
                raise RequestError(f"The request has over {_MOST_VALUES:,} JSON values.", 413)


def parse(kind: type[_BodyT], raw: bytes | bytearray) -> _BodyT:
    check_values(raw)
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
    if fault["type"] in ("extra_forbidden", "unserved"):
        advice = fault["msg"] if fault["type"] == "unserved" else ""
        return RequestError(f"{param} is not supported. {advice}".strip(), param=param)
    if fault["type"] == "model_type":
        return RequestError(f"{param or 'The body'} must be a JSON object.", param=param or None)
    if found := re.match(r"Input tag ('.{0,80}).* found using _", fault["msg"]):  # our own tags
        return RequestError(f"{param} of the type {found[1]} is not supported.", param=param)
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
