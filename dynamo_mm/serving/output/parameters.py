"""What a tool's schema says of a value, for calls that do not spell its type.

The schema may be malformed. Saying so is left to the grammar's compiler.
"""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$id", "$comment", "$defs", "definitions", "discriminator"}
)
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas that a value may choose from, with references followed.

    One whose keywords could not be merged with those around it is marked with `allOf`.
    """
    found: list[Schema] = []
    followed: set[str] = set()
    waiting: list[tuple[Any, Schema]] = [(schema, {})]
    while waiting:
        node, around = waiting.pop()
        if node is False:
            continue
        node = {k: v for k, v in node.items() if k not in ANNOTATIONS} if _is_schema(node) else {}
        if any(node[keyword] != around[keyword] for keyword in node.keys() & around.keys()):
            node["allOf"] = []
        node |= around
        if isinstance(reference := node.pop("$ref", None), str):
            if reference not in followed:
                followed.add(reference)
                waiting.append((_resolve(reference, root), node))
        elif keyword := _branching_keyword(node):
            waiting += [(branch, node) for branch in reversed(node.pop(keyword))]
        else:
            found.append(node)
    return found


def _is_schema(node: Any) -> bool:
    return isinstance(node, dict)


def _branching_keyword(node: Schema) -> str | None:
    for keyword in ("anyOf", "oneOf", "allOf"):
        branches = node.get(keyword)
        if isinstance(branches, list) and (keyword != "allOf" or len(branches) == 1):
            return keyword
    return None


def _resolve(reference: str, root: Schema) -> Any:
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if _is_schema(node) else None
    return node


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def types_of(alternative: Schema) -> set[str]:
    stated = alternative.get("type", [*_TYPE_NAMES.values()])
    types = set(map(str, stated)) if isinstance(stated, list) else {str(stated)}
    if "number" in types:
        types.add("integer")
    values = listed_values(alternative)
    return types if values is None else types & set(map(type_of, values))


def parameter_types(parameters: Schema, name: str) -> set[str]:
    schemas = [
        node["properties"][name]
        for node in alternatives(parameters, parameters)
        if _is_schema(node.get("properties")) and name in node["properties"]
    ] or [parameters.get("additionalProperties") or True]
    return {
        kind for node in alternatives({"anyOf": schemas}, parameters) for kind in types_of(node)
    }
