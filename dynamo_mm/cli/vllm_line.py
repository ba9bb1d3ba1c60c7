"""Rewrites a command line in the manner of `vllm serve` into one that our parser takes."""

import argparse
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dynamo_mm.cli.vllm_flags import (
    DONE_ANYWAY,
    DRAFTS,
    IDLE_DRAFT_KEYS,
    LIMITED,
    NO_EFFECT,
    SHORT,
    STORED_FORMATS,
    TASKS,
)
from dynamo_mm.config.engine import OWN_LAYER
from dynamo_mm.config.engine_file import read_entries
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.models import SECTION
from dynamo_mm.config.values import boolean, json_object, one_of, read_value, suggestion
from dynamo_mm.errors import StartupError

logger = logging.getLogger(__name__)

_OURS = {flag: each for each in FLAGS.values() for flag in each.flags}
_TAKES_VALUE = (
    {flag: not each.is_switch for flag, each in _OURS.items()}
    | DONE_ANYWAY
    | NO_EFFECT
    | dict.fromkeys([*LIMITED, *TASKS, *DRAFTS], True)
)


class _Given(NamedTuple):
    flag: str
    values: list[str]  # all up to the next flag, so a model's name may be among them

    @property
    def positive(self) -> str:
        return re.sub("^--no-", "--", self.flag)

    @property
    def setting(self) -> str:
        return _OURS[self.positive].name if self.positive in _OURS else self.positive


def add_line_arguments(parser: argparse.ArgumentParser) -> None:
    """Of a file, `rewrite` leaves only its list of models to be read."""
    parser.usage = "%(prog)s [MODEL] [flags]"
    help = "YAML of these flags, which override it, or of several models"
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help=help)


def rewrite(words: Sequence[str]) -> list[str]:
    """Raises StartupError for what cannot be honoured, and warns once of what has no effect."""
    typed = _with_model(_merged(list(_grouped(words))))
    overridden = {each.setting for each in typed}
    files = [Path(name) for each in typed if each.flag == "--config" for name in each.values]
    stored = [each for file in files for each in _read(file) if each.setting not in overridden]
    line = [*stored, *(each for each in typed if each.flag != "--config")]
    ours = [f"--config={file}" for file in files]
    idle: dict[str, None] = {}
    for each in line:
        flag, values = each
        if each.positive in NO_EFFECT or (flag != each.positive and each.positive in DONE_ANYWAY):
            idle[flag] = None
        elif flag == "--quantization" and values and values[0].lower().startswith(STORED_FORMATS):
            idle[f"{flag} {values[0]} (a checkpoint is read in the format that it has)"] = None
        elif flag in TASKS:
            task = TASKS[flag][read_value(flag, one_of(*TASKS[flag]), values[0])]
            if task:  # the later of two wins, and `pool` says least
                ours.insert(0 if task == "pool" else len(ours), f"--task={task}")
        elif flag in DRAFTS:
            is_whole = flag == DRAFTS[0]
            asked = read_value(flag, json_object, values[0]) if is_whole else {"method": values[0]}
            ours += _draft_flags(flag, asked)
            idle |= {f"{flag}.{key}": None for key in asked if key.startswith(IDLE_DRAFT_KEYS)}
        elif flag in LIMITED:
            _check(each)
        elif flag == "--served-model-name" and values[1:]:
            if not any(other.setting == "model" for other in line):
                raise StartupError(f"name the model before {flag}, which takes all that follows")
            ours += [f"{flag}={values[0]}", "--model-aliases", *values[1:]]
        elif each.positive not in DONE_ANYWAY | LIMITED:
            ours += [f"{flag}={values[0]}"] if len(values) == 1 else [flag, *values]
    if idle:
        logger.warning("These flags have no effect here: %s", ", ".join(idle))
    return ours


def _draft_flags(flag: str, asked: dict[str, Any]) -> Iterator[str]:
    for key, value in asked.items():
        if key == "num_speculative_tokens":
            yield f"--max-draft-tokens={value}"
        elif key == "method" and str(value).endswith(OWN_LAYER):
            yield f"--draft-model={OWN_LAYER}"
        elif key in ("method", "model") and value in ("ngram", "[ngram]", "suffix"):
            yield "--drafts"
        elif key == "model":
            yield f"--draft-model={value}"
        elif (key, value) != ("method", "draft_model") and not key.startswith(IDLE_DRAFT_KEYS):
            advice = "drafts come from ngram, draft_model or mtp"
            raise StartupError(f"{flag}: {key[:80]} cannot be {str(value)[:80]!r}: {advice}")


def _grouped(words: Sequence[str]) -> Iterator[_Given]:
    current = _Given("", [])
    for word in words:
        if found := re.fullmatch(r"(--?[a-zA-Z][\w-]*)(\.[\w.-]+)?(?:=(.*))?", word, re.DOTALL):
            yield current
            name, path, value = found.groups()
            name = SHORT.get(name, name).replace("_", "-")
            if name.startswith("-O"):
                name, value = "--optimization-level", name[2:] or value
            current = _Given(name + (path or ""), [] if value is None else [value])
        else:
            current.values.append(word)
    yield current


def _merged(line: list[_Given]) -> list[_Given]:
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
        plain.append(_Given("", each.values[1:]))
    for each in plain:
        if each.flag in objects:
            raise StartupError(f"{each.flag} is given both whole and by its keys")
    return plain + [_Given(flag, [json.dumps(value)]) for flag, value in objects.items()]


def _with_model(line: list[_Given]) -> list[_Given]:
    """A word that no flag takes is the model."""
    flags, loose = [], []
    for flag, values in line:
        positive = _Given(flag, values).positive
        ours = _OURS.get(flag)
        takes_all = flag == "--served-model-name" or (ours and (ours.repeats or ours.per_role))
        count = int(_TAKES_VALUE.get(positive, flag == "--config"))
        if takes_all or (flag and flag != "--config" and positive not in _TAKES_VALUE):
            count = len(values)
        if len(values) < count and flag not in LIMITED and flag not in _OURS:
            raise StartupError(f"{flag} needs a value")
        if flag == "--api-key" and values[1:]:  # or a second key would be sent to the Hub
            raise StartupError("--api-key takes one key; name the model before it")
        loose += values[count:]
        flags += [_Given(flag, values[:count])] if flag else []
    if loose[1:] or (loose and any(each.setting == "model" for each in flags)):
        raise StartupError(f"{loose[-1][:80]!r} belongs to no flag, and the model is already named")
    return flags + [_Given("--model", loose)] * len(loose)


def _check(given: _Given) -> None:
    allowed, advice = LIMITED[given.flag]
    if not allowed:
        raise StartupError(f"{given.flag} is not supported: {advice}")
    if (value := "".join(given.values)).lower() not in allowed:
        raise StartupError(f"{given.flag} cannot be {value[:80]!r}: {advice}")


def _read(file: Path) -> Iterator[_Given]:
    lines: dict[str, int] = {}
    for entry in read_entries(file):
        if entry.name == SECTION:
            continue
        given = _Given("--" + entry.name.replace("_", "-"), [])
        if given.positive not in _TAKES_VALUE:
            known = (flag[2:].replace("-", "_") for flag in _TAKES_VALUE)
            raise entry.error(f"is not a flag of serve{suggestion(entry.name, known)}")
        if given.setting in lines:
            raise entry.error(f"is already set on line {lines[given.setting]}")
        lines[given.setting] = entry.line
        if entry.is_null:
            continue
        is_off = entry.node.tag.endswith(":bool") and not entry.read(boolean)
        if given.flag in LIMITED and is_off:
            continue
        if _TAKES_VALUE[given.positive]:
            yield _Given(given.flag, entry.texts())
        elif entry.read(boolean) == (given.flag == given.positive):
            yield _Given(given.positive, [])
        elif given.positive in _OURS:
            yield _Given(f"--no-{given.positive[2:]}", [])
