"""The one reader of YAML, for engine files, server files and files of keys.

Values are read from the parser's nodes, as text. That gives every error its line, and avoids
YAML 1.1's surprises: a repeated key wins silently, 016 is fourteen and 8e9 is a string.
"""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from dynamo_mm.config.values import Reader
from dynamo_mm.errors import StartupError

# From a key as it is spelt to what it sets. It raises ValueError with the whole complaint.
Meaning = Callable[[str], str]


@dataclass(frozen=True)
class YamlKey:
    name: str  # as the file spells it, after its section
    path: Path
    line: int
    node: yaml.Node  # its value

    @property
    def is_null(self) -> bool:
        return _is_null(self.node)

    def error(self, complaint: str) -> StartupError:
        return StartupError(f"{self.path}, line {self.line}: {self.name} {complaint}")

    def read(self, reader: Reader) -> Any:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.error("must be a single value, not a list or a mapping")
        try:
            return reader(self.node.value)
        except ValueError as error:
            raise self.error(str(error)) from None

    def read_all(self, reader: Reader) -> list[Any]:
        """A list's values, or a single one."""
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        return [YamlKey(self.name, self.path, self.line, node).read(reader) for node in nodes]

    def plain(self) -> Any:
        """The value with the types that YAML gives it."""
        try:
            return yaml.SafeLoader("").construct_document(self.node)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise self.error("has a value that cannot be read") from None

    def texts(self) -> list[str]:
        """As they would follow a flag, where a mapping is JSON."""
        if not isinstance(self.node, yaml.MappingNode):
            return self.read_all(str)
        try:
            return [json.dumps(self.plain())]
        except (TypeError, ValueError):
            raise self.error("must hold only what JSON can") from None

    def items(self, meaning: Meaning) -> Iterator[tuple[str, dict[str, "YamlKey"]]]:
        """Of a list of mappings: where each stands, and its keys."""
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else []
        if not nodes or not all(isinstance(node, yaml.MappingNode) for node in nodes):
            raise self.error("must be a list, with `- key: value` lines under it")
        for node in nodes:
            keys = _by_meaning(_keys(node, self.path), meaning, "; does an item lack its dash?")
            yield f"{self.path}, line {node.start_mark.line + 1}", keys


def read_yaml(path: Path, meaning: Meaning, sections: Collection[str] = ()) -> dict[str, YamlKey]:
    """The keys in order, by what they set. Each section is followed by its own, as `a.b`."""
    return _by_meaning(_keys(_parse(path), path, sections), meaning)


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


def _keys(
    mapping: yaml.Node | None, path: Path, sections: Collection[str] = (), prefix: str = ""
) -> Iterator[YamlKey]:
    for left, node in mapping.value if mapping else ():
        name = left.value if isinstance(left, yaml.ScalarNode) else "a list or a mapping"
        name = name[:80] if name.isprintable() else ascii(name[:80])
        key = YamlKey(prefix + name, path, left.start_mark.line + 1, node)
        yield key
        if name in sections and not key.is_null:
            if not isinstance(node, yaml.MappingNode):
                raise key.error("must hold indented `key: value` lines")
            yield from _keys(node, path, prefix=f"{name}.")


def _by_meaning(keys: Iterator[YamlKey], meaning: Meaning, hint: str = "") -> dict[str, YamlKey]:
    found: dict[str, YamlKey] = {}
    for key in keys:
        try:
            first = found.setdefault(meaning(key.name), key)
        except ValueError as error:
            raise StartupError(f"{key.path}, line {key.line}: {error}") from None
        if first is not key:
            raise key.error(f"is already set on line {first.line}{hint}")
    return found


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
