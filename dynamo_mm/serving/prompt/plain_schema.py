"""Says what a schema says in keywords that llguidance knows. Generators like zod use others."""

from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.output.parameters import ANNOTATIONS
from dynamo_mm.serving.prompt.lark import json_expression

_MOST_OPTIONAL = 1000  # the workers' parser weighs them all at each key, within an engine step
_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_IDLE: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
}


def plain(node: Any, param: str, *, lenient: bool) -> Any:
    """A lenient schema loses the patterns that cannot be enforced, such as look-aheads.

    The schema may be malformed. Saying so is left to the grammar's compiler.
    """
    if isinstance(node, list):
        return [plain(each, param, lenient=lenient) for each in node]
    if not isinstance(node, dict):
        return node
    node = _without_property_names(node)
    node = {key: value for key, value in node.items() if value not in _IDLE.get(key, ())}
    if lenient and not _is_known("pattern", node.get("pattern")):
        del node["pattern"]
    # zod names a format of its own, and spells it out as a pattern.
    if node.keys() & {"pattern", "allOf"} and not _is_known("format", node.get("format")):
        del node["format"]
    patterns = node.get("patternProperties")
    if (
        lenient
        and isinstance(patterns, dict)
        and not all(_is_known("pattern", p) for p in patterns)
    ):
        del node["patternProperties"]
        node["additionalProperties"] = True
    for key, value in node.items():
        if key in _SCHEMAS:
            node[key] = plain(value, param, lenient=lenient)
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            node[key] = {name: plain(each, param, lenient=lenient) for name, each in value.items()}
    names, required = node.get("properties", {}), node.get("required", [])
    are_sound = isinstance(names, dict) and isinstance(required, list)
    if are_sound and len(names) - len(required) > _MOST_OPTIONAL:
        raise RequestError(
            f"{param} has an object with over {_MOST_OPTIONAL} optional properties. Require some "
            "of them, or group them in smaller objects.",
            param=param,
        )
    return node


def _without_property_names(node: dict[str, Any]) -> dict[str, Any]:
    names = node.get("propertyNames")
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return node
    asked = names.keys() - ANNOTATIONS - {"type"}
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    if not asked or node.keys() & {"properties", "patternProperties"}:
        return node if asked else rest
    values, rest["additionalProperties"] = node.get("additionalProperties", True), False
    if asked == {"pattern"}:
        return rest | {"patternProperties": {str(names["pattern"]): values}}
    # Each name gets a copy of the values' schema, so nesting these would multiply their sizes.
    if asked == {"enum"} and isinstance(names["enum"], list) and _is_flat(values):
        return rest | {"properties": {n: values for n in names["enum"] if isinstance(n, str)}}
    return node


def _is_flat(schema: Any) -> bool:
    return len(text := repr(schema)) < 1000 and "propertyNames" not in text


def _is_known(keyword: str, value: Any) -> bool:
    return not isinstance(value, str) or _compiles(keyword, value)


@lru_cache(maxsize=64)
def _compiles(keyword: str, value: str) -> bool:
    expression = json_expression({"type": "string", keyword: value}, lenient=False)
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {expression}"))
