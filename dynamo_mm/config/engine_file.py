"""Reads an engine file into the settings of our engine."""

from pathlib import Path
from typing import Any

from dynamo_mm.config import engine_keys as keys
from dynamo_mm.config.engine import GRAPH_LIMIT, OWN_LAYER
from dynamo_mm.config.values import one_of, suggestion, whole
from dynamo_mm.config.yaml_file import YamlKey, read_yaml

_GRAPH_FIELD = "cuda_graph_batch_sizes"


def read_engine_file(path: Path, ignored: list[str]) -> dict[str, Any]:
    """What the file sets, by field of EngineConfig. Keys that do not apply join `ignored`."""
    found = read_yaml(path, _meaning, keys.SECTIONS)
    given = {name: key for name, key in found.items() if not key.is_null}
    settings: dict[str, Any] = {}
    for name, key in given.items():
        if each := keys.SETTINGS.get(name):
            settings[each.name] = key.read(each.reader)
        elif name in keys.FIXED:
            reader, only, advice = keys.FIXED[name]
            if key.read(reader) != only:
                raise key.error(f"cannot be {key.node.value[:80]!r}: {advice}")
        elif name in keys.UNSUPPORTED:
            raise key.error(f"is not supported: {keys.UNSUPPORTED[name]}")
        elif name in keys.IGNORED:
            ignored.append(name)
    if listed := given.get(keys.GRAPH_SIZES):
        settings[_GRAPH_FIELD] = _graph_sizes(listed, settings.get(_GRAPH_FIELD))
    # As in TensorRT-LLM, a null here turns graphs off. Any other null leaves its setting alone.
    if keys.GRAPHS in found:
        settings[_GRAPH_FIELD] = settings.get(_GRAPH_FIELD) if keys.GRAPHS in given else ()
    if kind := given.get(keys.DRAFT_KIND):
        _apply_draft_kind(kind, settings)
    return settings


def _meaning(name: str) -> str:
    if keys.current(name) in keys.KNOWN:
        return keys.SETTINGS[name].keys[0] if name in keys.SETTINGS else name
    # A slip of indentation is as common as one of spelling.
    leaf = name.rpartition(".")[2]
    homes = " or ".join(sorted(key for key in keys.KNOWN if key.rpartition(".")[2] == leaf))
    hint = f"; did you mean {homes}? Check its indentation." if homes else ""
    raise ValueError(f"{name} is not a known key{hint or suggestion(name, keys.KNOWN)}")


def _graph_sizes(listed: YamlKey, up_to: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if not isinstance(listed.plain(), list):
        raise listed.error("must be a list, as in [1, 2, 4]")
    sizes = sorted(set(listed.read_all(whole(1))))
    if sizes and up_to and sizes[-1] > up_to[-1]:
        raise listed.error(f"goes above {GRAPH_LIMIT}, which is {up_to[-1]}")
    return tuple(sizes) or up_to


def _apply_draft_kind(key: YamlKey, settings: dict[str, Any]) -> None:
    kind = key.read(one_of("AUTO", "NGram", "DraftTarget", "Draft_Target", "MTP"))
    if kind.startswith("Draft") != ("draft_model" in settings):
        raise key.error("must be DraftTarget with a speculative_model, and only then")
    if kind == "MTP":
        settings["draft_model"] = OWN_LAYER
    elif not kind.startswith("Draft"):
        settings["drafts"] = True
