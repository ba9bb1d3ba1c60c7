"""Reads an engine's YAML file.

Values are read from the parser's nodes, as text. That gives every error its line, and avoids
YAML 1.1's surprises: a repeated key wins silently, 016 is fourteen and 8e9 is a string.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dynamo_mm.config import engine_keys as keys
from dynamo_mm.config.engine import GRAPH_LIMIT, OWN_LAYER
from dynamo_mm.config.values import Reader, boolean, one_of, suggestion, whole
from dynamo_mm.errors import StartupError

_GRAPH_FIELD = "cuda_graph_batch_sizes"


@dataclass
class EngineFile:
    settings: dict[str, Any] = field(default_factory=dict)  # by field of EngineConfig
    ignored: list[str] = field(default_factory=list)  # keys that do not apply to this engine


@dataclass(frozen=True)
class Entry:
    name: str  # as the file spells it, after its section
    place: str
    line: int
    node: yaml.Node

    @property
    def is_null(self) -> bool:
        return _is_null(self.node)

    def error(self, complaint: str) -> StartupError:
        return StartupError(f"{self.place}, line {self.line}: {self.name} {complaint}")

    def read(self, reader: Reader, node: yaml.Node | None = None) -> Any:
        node = node or self.node
        if not isinstance(node, yaml.ScalarNode):
            raise self.error("must be a single value, not a list or a mapping")
        try:
            return reader(node.value)
        except ValueError as error:
            raise self.error(str(error)) from None

    def texts(self) -> list[str]:
        """A list's values or a single one. A mapping gives its JSON."""
        if isinstance(self.node, yaml.MappingNode):
            try:
                return [json.dumps(yaml.safe_load(yaml.serialize(self.node)))]
            except (yaml.YAMLError, TypeError, ValueError):
                raise self.error("must hold only what JSON can") from None
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        return [self.read(str, node) for node in nodes]

    def items(self) -> list[tuple[str, list["Entry"]]]:
        """Of a list of mappings: where each stands, and its entries."""
        nodes = self.node.value
        if not isinstance(self.node, yaml.SequenceNode) or not all(
            isinstance(node, yaml.MappingNode) for node in nodes
        ):
            raise self.error("must be a list, with `- key: value` lines under it")
        return [
            (f"{self.place}, line {node.start_mark.line + 1}", list(_entries(node, self.place)))
            for node in nodes
        ]


def read_engine_file(path: Path) -> EngineFile:
    """Only what the file sets. Raises StartupError for anything that cannot be honoured."""
    entries: dict[str, Entry] = {}
    for entry in read_entries(path):
        key = keys.OLD_NAMES.get(entry.name, entry.name)
        if key not in keys.KNOWN and key != keys.OLD_SECTION:
            raise entry.error(f"is not a known key{_hint(entry.name)}")
        if (first := entries.setdefault(key, entry)) is not entry:
            raise entry.error(f"is already set on line {first.line}")
    # As in TensorRT-LLM, a null here turns graphs off. Any other null leaves its setting alone.
    graphs_off = keys.GRAPHS in entries and entries[keys.GRAPHS].is_null
    entries = {key: entry for key, entry in entries.items() if not entry.is_null}
    result = EngineFile()
    for key, entry in entries.items():
        _apply(key, entry, result)
    _apply_graphs(entries, graphs_off, result.settings)
    if kind := entries.get(keys.DRAFT_KIND):
        _apply_draft_kind(kind, result.settings)
    return result


def read_entries(path: Path) -> Iterator[Entry]:
    """The file's keys in order, each section followed by its own."""
    return _entries(_parse(path), str(path))


def _parse(path: Path) -> yaml.Node | None:
    try:
        content = path.read_bytes()
        documents = [node for node in yaml.compose_all(content) if not _is_null(node)]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; retype its no-break spaces" * ("\N{NO-BREAK SPACE}".encode() in content)
        raise StartupError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise StartupError(f"{path} is not YAML text; save it as UTF-8") from None
    if len(documents) > 1:
        raise StartupError(f"{path} holds {len(documents)} YAML documents; it must hold one")
    if documents and not isinstance(documents[0], yaml.MappingNode):
        raise StartupError(f"{path} must hold `key: value` lines, with a space after each colon")
    return documents[0] if documents else None


def _entries(mapping: yaml.Node | None, place: str, section: str = "") -> Iterator[Entry]:
    for key, node in mapping.value if mapping else ():
        name = key.value if isinstance(key, yaml.ScalarNode) else "a list or a mapping"
        name = name[:80] if name.isprintable() else ascii(name[:80])
        prefix = f"{section}." if section in keys.SECTIONS else ""
        entry = Entry(prefix + name, place, key.start_mark.line + 1, node)
        yield entry
        if entry.name in (*keys.SECTIONS, keys.OLD_SECTION) and not _is_null(node):
            if not isinstance(node, yaml.MappingNode):
                raise entry.error("must hold indented `key: value` lines")
            yield from _entries(node, place, entry.name)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _hint(name: str) -> str:
    """Looks under every section, since a slip of indentation is as common as one of spelling."""
    leaf = name.rpartition(".")[2]
    if homes := sorted(key for key in keys.KNOWN if key.rpartition(".")[2] == leaf):
        return f"; did you mean {' or '.join(homes)}? Check its indentation."
    return suggestion(name, [*keys.KNOWN, *keys.OLD_NAMES, keys.OLD_SECTION])


def _apply(key: str, entry: Entry, result: EngineFile) -> None:
    if key in keys.SETTINGS:
        name, reader = keys.SETTINGS[key]
        value = entry.read(reader)
        if result.settings.setdefault(name, value) != value:
            raise entry.error(f"contradicts another key that sets {name}")
    elif key in keys.FIXED:
        reader, only, advice = keys.FIXED[key]
        if entry.read(reader) != only:
            raise entry.error(f"cannot be {entry.node.value[:80]!r}: {advice}")
    elif key in keys.UNSUPPORTED:
        raise entry.error(f"is not supported: {keys.UNSUPPORTED[key]}")
    elif key in keys.IGNORED:
        result.ignored.append(entry.name)


def _apply_graphs(entries: dict[str, Entry], off: bool, settings: dict[str, Any]) -> None:
    switch = entries.get(keys.GRAPH_SWITCH)
    if switch or keys.GRAPHS in entries:
        settings.setdefault(_GRAPH_FIELD, None)
    if listed := entries.get(keys.GRAPH_SIZES):
        if not isinstance(listed.node, yaml.SequenceNode):
            raise listed.error("must be a list, as in [1, 2, 4]")
        sizes = sorted({listed.read(whole(1), item) for item in listed.node.value})
        up_to = settings.get(_GRAPH_FIELD)
        if sizes and up_to and sizes[-1] > up_to[-1]:
            raise listed.error(f"goes above {GRAPH_LIMIT}, which is {up_to[-1]}")
        settings[_GRAPH_FIELD] = tuple(sizes) or up_to
    if (switch and not switch.read(boolean)) or off:
        settings[_GRAPH_FIELD] = ()


def _apply_draft_kind(entry: Entry, settings: dict[str, Any]) -> None:
    kind = entry.read(one_of("AUTO", "NGram", "DraftTarget", "Draft_Target", "MTP"))
    if kind.startswith("Draft") != ("draft_model" in settings):
        raise entry.error("must be DraftTarget with a speculative_model, and only then")
    if kind == "MTP":
        settings["draft_model"] = OWN_LAYER
    elif not kind.startswith("Draft"):
        settings["drafts"] = True
