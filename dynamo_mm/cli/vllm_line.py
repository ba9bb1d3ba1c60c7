"""Splits a command line in the manner of `vllm serve` into flags."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from dynamo_mm.config.spellings import OFF, ON, TAKES_VALUE, GivenFlag, flag_named
from dynamo_mm.config.vllm_flags import SHORT
from dynamo_mm.errors import StartupError

CONFIG = "--config"


def read_line(words: Sequence[str]) -> list[GivenFlag]:
    """A word that no flag takes is the model."""
    flags, loose = list[GivenFlag](), list[str]()
    for name, values in _merged(list(_grouped(words))):
        if not name:
            loose += values
            continue
        try:
            flag, is_negated = (name, False) if name == CONFIG else flag_named(name)
        except ValueError as error:
            raise StartupError(str(error)) from None
        if flag == "--api-key" and values[1:]:  # or a second key would be sent to the Hub
            raise StartupError("--api-key takes one key; name the model before it")
        if not TAKES_VALUE.get(flag, True):
            values = [*(OFF if is_negated else ON), *values]
        if not values:
            raise StartupError(f"{flag} needs a value")
        count = len(values) if GivenFlag(flag, values).takes_many else 1
        flags.append(GivenFlag(flag, values[:count]))
        loose += values[count:]
    if loose[1:] or (loose and any(each.setting == "model" for each in flags)):
        raise StartupError(f"{loose[-1][:80]!r} belongs to no flag, and the model is already named")
    return flags + [GivenFlag("--model", loose)] * len(loose)


def _grouped(words: Sequence[str]) -> Iterator[GivenFlag]:
    """Each flag with all words up to the next, so a model's name may be among them."""
    flag, values = "", list[str]()
    for word in words:
        if found := re.fullmatch(r"(--?[a-zA-Z][\w-]*)(\.[\w.-]+)?(?:=(.*))?", word, re.DOTALL):
            yield GivenFlag(flag, values)
            name, path, value = found.groups()
            name = SHORT.get(name, name).replace("_", "-")
            if name.startswith("-O"):
                name, value = "--optimization-level", name[2:] or value
            flag, values = name + (path or ""), [] if value is None else [value]
        else:
            values.append(word)
    yield GivenFlag(flag, values)


def _merged(line: list[GivenFlag]) -> list[GivenFlag]:
    """`--flag.key value` sets one key of a flag's JSON."""
    objects: dict[str, dict[str, Any]] = {}
    plain = []
    for each in line:
        flag, *path = each.flag.split(".")
        if not (path and each.values):
            plain.append(each)
            continue
        place = objects.setdefault(flag, {})
        for key in path[:-1]:
            if not isinstance(place := place.setdefault(key, {}), dict):
                raise StartupError(f"{each.flag}: {key} is already set to a single value")
        try:
            place[path[-1]] = json.loads(each.values[0])
        except ValueError:
            place[path[-1]] = each.values[0]
        plain.append(GivenFlag("", each.values[1:]))
    for each in plain:
        if each.flag in objects:
            raise StartupError(f"{each.flag} is given both whole and by its keys")
    return plain + [GivenFlag(flag, [json.dumps(value)]) for flag, value in objects.items()]
