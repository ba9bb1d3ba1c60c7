"""From flags, ours or vLLM's, to the texts of settings. A line, a file and a request all use it."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dynamo_mm.config import vllm_flags as vllm
from dynamo_mm.config.engine import OWN_LAYER
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.values import json_object, one_of, read_value, suggestion
from dynamo_mm.errors import StartupError

logger = logging.getLogger(__name__)

OURS = {flag: each for each in FLAGS.values() for flag in each.flags}
TAKES_VALUE = (
    {flag: not each.is_switch for flag, each in OURS.items()}
    | vllm.DONE_ANYWAY
    | vllm.NO_EFFECT
    | dict.fromkeys([*vllm.LIMITED, *vllm.TASKS, *vllm.DRAFTS], True)
    | {"--mm-encoder-only": False}
)
ON, OFF = ["true"], ["false"]


class GivenFlag(NamedTuple):
    flag: str
    values: Sequence[str]  # a switch's are ON or OFF

    @property
    def setting(self) -> str:
        return OURS[self.flag].name if self.flag in OURS else self.flag

    @property
    def takes_many(self) -> bool:
        ours = OURS.get(self.flag)
        return self.flag == "--served-model-name" or bool(ours and (ours.repeats or ours.per_role))


def flag_named(name: str) -> tuple[str, bool]:
    """The flag that a word or a key stands for, and whether `no-` turns it off."""
    flag = "--" + name.lstrip("-").replace("_", "-")
    if flag in TAKES_VALUE:
        return flag, False
    if TAKES_VALUE.get(switch := flag.replace("--no-", "--", 1)) is False:
        return switch, True
    hint = suggestion(flag[2:], (known[2:].replace("-", "_") for known in TAKES_VALUE))
    if name.startswith("-"):
        hint = hint.replace("_", "-").replace("mean ", "mean --")
    raise ValueError(f"{name[:80]} is not a flag of serve{hint}")


def texts_of(flags: Sequence[GivenFlag]) -> dict[str, Any]:
    """For `read_deployment`. Refuses what cannot be honoured, and warns of what has no effect."""
    texts: dict[str, Any] = {}
    idle: list[str] = []
    for each in flags:
        for flag, values in _translated(each, idle):
            ours = OURS[flag]
            if ours.repeats or ours.per_role:
                texts[ours.name] = [*texts.get(ours.name, ()), *values]
            elif (flag, values) == ("--task", ["pool"]):  # of two, it says less
                texts.setdefault(ours.name, "pool")
            else:
                texts[ours.name] = values[0]
    if idle:
        logger.warning("These flags have no effect here: %s", ", ".join(dict.fromkeys(idle)))
    return texts


def _translated(given: GivenFlag, idle: list[str]) -> Iterator[tuple[str, Sequence[str]]]:
    flag, values = given
    if flag in vllm.LIMITED:
        _check_limited(flag, "".join(values))
    elif flag in vllm.NO_EFFECT or flag in vllm.DONE_ANYWAY:
        if (values == OFF) == (flag in vllm.DONE_ANYWAY):
            idle.append(f"--no-{flag[2:]}" if values == OFF else flag)
    elif not values or (values[1:] and not given.takes_many):
        raise StartupError(f"{flag} {'takes one value' if values else 'needs a value'}")
    elif flag == "--quantization" and values[0].lower().startswith(vllm.STORED_FORMATS):
        idle.append(f"{flag} {values[0]} (a checkpoint is read in the format that it has)")
    elif flag in vllm.TASKS:
        if task := vllm.TASKS[flag][read_value(flag, one_of(*vllm.TASKS[flag]), values[0])]:
            yield "--task", [task]
    elif flag in vllm.DRAFTS:
        is_whole = flag == vllm.DRAFTS[0]
        asked = read_value(flag, json_object, values[0]) if is_whole else {"method": values[0]}
        yield from _draft_flags(flag, asked, idle)
    else:
        yield given
        if flag == "--served-model-name" and values[1:]:
            yield "--model-aliases", values[1:]


def _check_limited(flag: str, value: str) -> None:
    allowed, advice = vllm.LIMITED[flag]
    if value.lower() not in (*allowed, *OFF):
        complaint = f"cannot be {value[:80]!r}" if allowed else "is not supported"
        raise StartupError(f"{flag} {complaint}: {advice}")


def _draft_flags(flag: str, asked: dict[str, Any], idle: list[str]) -> Iterator[GivenFlag]:
    for key, value in asked.items():
        if key == "num_speculative_tokens":
            yield GivenFlag("--max-draft-tokens", [str(value)])
        elif key == "method" and str(value).endswith(OWN_LAYER):
            yield GivenFlag("--draft-model", [OWN_LAYER])
        elif key in ("method", "model") and value in ("ngram", "[ngram]", "suffix"):
            yield GivenFlag("--drafts", ON)
        elif key == "model":
            yield GivenFlag("--draft-model", [str(value)])
        elif key.startswith(vllm.IDLE_DRAFT_KEYS):
            idle.append(f"{flag}.{key}")
        elif (key, value) != ("method", "draft_model"):
            advice = "drafts come from ngram, draft_model or mtp"
            raise StartupError(f"{flag}: {key[:80]} cannot be {str(value)[:80]!r}: {advice}")
