"""Readers of one setting's text, shared by flags and engine files. Each raises ValueError."""

import json
import math
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from dynamo_mm.errors import StartupError

Reader = Callable[[str], Any]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_value(name: str, read: Reader, text: str) -> Any:
    try:
        return read(text)
    except ValueError as error:
        raise StartupError(f"{name} {error}") from None


def refuse(text: str, wanted: str) -> NoReturn:
    raise ValueError(f"must be {wanted}, not {text[:80]!r}")


def number(wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        return value if math.isfinite(value) and accepts(value) else refuse(text, wanted)

    return read


def whole(low: int, high: int | None = None) -> Callable[[str], int]:
    """Takes 8e9 too, and vLLM's units: 4k is 4,000 and 4K is 4,096."""
    bounds = f"of {low} or more" if high is None else f"from {low} to {high}"
    top = 2**53 - 1 if high is None else high  # below this a float is exact
    read = number(f"a whole number {bounds}", lambda n: n.is_integer() and low <= n <= top)
    return lambda text: int(read(_without_unit(text)))


def _without_unit(text: str) -> str:
    if not (found := re.fullmatch(r"(\d{1,16}(?:\.\d{1,16})?)([kmgtKMGT])", text.strip())):
        return text
    count, unit = found.groups()
    return str(
        Decimal(count) * (1000 if unit.islower() else 1024) ** ("kmgt".index(unit.lower()) + 1)
    )


def one_of(*names: str) -> Callable[[str], str]:
    """Ignores case, and takes a dash for an underscore."""
    spellings = {_plain(name): name for name in names}
    return lambda text: spellings.get(_plain(text)) or refuse(text, f"one of {', '.join(names)}")


def boolean(text: str) -> bool:
    value = _BOOLEANS.get(_plain(text))
    return refuse(text, "true or false") if value is None else value


def word(text: str) -> str:
    return text.strip() or refuse(text, "some text")


def path(text: str) -> Path | None:
    """An empty path is no path, as in Dynamo."""
    return Path(text).expanduser() if text else None


def label(text: str) -> dict[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        refuse(text, "KEY=VALUE, as in zone=a or decode:zone=a")
    return {key.strip(): value.strip()}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else refuse(text, 'a JSON object, as in {"key": 1}')


def suggestion(name: str, known: Iterable[str]) -> str:
    near = get_close_matches(_plain(name), list(known), n=1, cutoff=0.75)
    return f"; did you mean {near[0]}?" if near else ""


def _plain(text: str) -> str:
    return text.strip().lower().replace("-", "_")


positive = number("a number above 0", lambda value: value > 0)
not_negative = number("a number of 0 or more", lambda value: value >= 0)
fraction = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
