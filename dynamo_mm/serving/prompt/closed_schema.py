"""Keeps a model from inventing keys where a schema lists its own and says nothing of others.

Such keys are valid, but they break `function(**arguments)`, and a small model writes them until
its tokens run out. Whatever the closed schema allows, the client's allows too.
"""

import copy
from collections.abc import Iterator
from typing import Any

# With these, closing one object can change what another part of the schema means.
_ENTANGLING = {"allOf", "oneOf", "not", "if", "dependentSchemas", "dependentRequired"}
_REFERRING = {"$ref", "anyOf"}
_ABOUT_KEYS = {"properties", "required", "minProperties"}
_ALLOWING_MORE = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    result = copy.deepcopy(schema)
    for node in list(_walk(result)):
        keywords = node.keys()
        if keywords & _ENTANGLING or (keywords & _REFERRING and keywords & _ABOUT_KEYS):
            return schema
        names, required = node.get("properties"), node.get("required", [])
        if (
            names
            and isinstance(names, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in names for name in required)
            and not keywords & _ALLOWING_MORE
        ):
            node["additionalProperties"] = False
    return result


def _walk(node: Any) -> Iterator[dict[str, Any]]:
    """The schema may be malformed. Saying so is left to the grammar's compiler."""
    if isinstance(node, list):
        for item in node:
            yield from _walk(item)
    elif isinstance(node, dict):
        yield node
        for keyword in ("items", "prefixItems", "anyOf", "additionalProperties"):
            yield from _walk(node.get(keyword))
        for keyword in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(children := node.get(keyword), dict):
                yield from _walk(list(children.values()))
