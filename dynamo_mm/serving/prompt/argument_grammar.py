"""Holds a call's arguments to their schema where the model does not write them as JSON.

Only what a syntax spells in its own way is built here. Every other value is llguidance's JSON.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.output.literals import KEY_CHARACTER
from dynamo_mm.serving.output.markup import GEMMA_QUOTE, PARAMETER_CLOSE, PARAMETER_OPEN, Syntax
from dynamo_mm.serving.output.parameters import Schema, alternatives, listed_values, types_of
from dynamo_mm.serving.prompt.lark import ANY_TEXT, Rules, json_expression, without

# What comes before a key, behind it, and between two members.
_PUNCTUATION = {
    Syntax.PYTHON: ("", "=", ", "),
    Syntax.XML: (PARAMETER_OPEN, ">\n", ""),
    Syntax.GEMMA: ("", ":", ","),
}
_XML_END = f"\n{PARAMETER_CLOSE}\n"
_PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_COMBINING = {"allOf", "not", "if"}
# By type, the keywords that these rules cannot enforce.
_BEYOND = {
    "object": _COMBINING
    | {"enum", "const", "minProperties", "maxProperties", "patternProperties", "propertyNames"}
    | {"dependentRequired", "dependentSchemas"},
    "array": _COMBINING | {"enum", "const", "prefixItems", "additionalItems"},
    "string": _COMBINING,
}
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(\d\d\d\d-({_DAY})|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ROOT = "#/$defs/parameters"


class ArgumentGrammar:
    def __init__(self, rules: Rules, syntax: Syntax, schema: Schema, *, strict: bool) -> None:
        self._rules = rules
        self._syntax = syntax
        self._root = schema
        self._strict = strict
        self._value_rules: dict[str, str] = {}
        self._unwritten: list[tuple[str, Any]] = []

    def write(self) -> str:
        """Return the name of the rule for what lies between a call's header and its ending."""
        objects = alternatives(self._root, self._root)
        for node in objects:
            self._check(node.keys() & _BEYOND["object"])
        name = self._rules.add(" | ".join(map(self._members, objects)))
        while self._unwritten:
            rule, schema = self._unwritten.pop()
            self._rules[rule] = self._spellings(schema)
        return name

    def _check(self, unenforced: set[str]) -> None:
        if unenforced and self._strict:
            raise RequestError(
                f"tools cannot be enforced: this model's calls do not allow for {min(unenforced)} "
                "in a strict schema.",
                param="tools",
            )

    def _has_values(self, schema: Any) -> bool:
        return any(map(types_of, alternatives(schema, self._root)))

    def _value(self, schema: Any) -> str:
        """Its rule is written later, since a schema may refer to itself."""
        key = json.dumps(schema)
        if key not in self._value_rules:
            self._value_rules[key] = self._rules.add("")
            self._unwritten.append((self._value_rules[key], schema))
        return self._value_rules[key]

    def _members(self, node: Schema) -> str:
        """Keys come in the order in which the prompt declares them, as in JSON."""
        rules, (before, behind, comma) = self._rules, _PUNCTUATION[self._syntax]
        required, others = node.get("required", []), node.get("additionalProperties", True)
        listed = node.get("properties", {})
        schemas = listed | {key: others for key in required if key not in listed}
        keys = [key for key in schemas if key in required or self._has_values(schemas[key])]
        if self._syntax is Syntax.GEMMA:
            keys.sort(key=str.lower)
        comma = rules.literal(comma)
        # The members from one key on: with none before them, and behind another.
        leading = following = '""'
        if self._has_values(others):
            taken = " | ".join(map(json.dumps, schemas)) or '""'
            name = f"(/[A-Za-z0-9_.-]+/ & ~({taken}))"
            key = rules.add(
                f"{rules.literal(before)} {name} {json.dumps(behind)}", is_terminal=True
            )
            member = f"{key} {self._value(others)}"
            following = rules.add(f"({comma} {member})*")
            leading = rules.add(f"({member} {following})?")
        for key in reversed(keys):
            member = f"{json.dumps(before + _spell_key(key) + behind)} {self._value(schemas[key])}"
            if key in required:
                leading = rules.add(f"{member} {following}")
                following = rules.add(f"{comma} {leading}")
            else:
                leading = rules.add(f"{member} {following} | {leading}")
                following = rules.add(f"({comma} {member})? {following}")
        return leading

    def _spellings(self, schema: Any) -> str:
        own: list[str] = []
        words: list[str] = []
        as_json: list[Schema] = []
        for node in alternatives(schema, self._root):
            types = types_of(node)
            for kind in sorted(types):
                if spelling := self._own_spelling(node, kind):
                    own.append(spelling)
                    types.remove(kind)
                elif not node.keys() & {"enum", "const", *_COMBINING}:
                    words += _PYTHON_WORDS.get(kind, [])
            if types:
                as_json.append(node | {"type": sorted(types)})
        if as_json or not own:  # llguidance refuses a schema that nothing satisfies
            words.append(self._json({"anyOf": as_json if own else [schema]}))
        if words and self._syntax is Syntax.XML:
            words = [f"({' | '.join(words)}) {json.dumps(_XML_END)}"]
        return " | ".join(own + words)

    def _own_spelling(self, node: Schema, kind: str) -> str | None:
        if kind == "string" and self._syntax is not Syntax.PYTHON:
            return self._string(node)
        if self._syntax is not Syntax.GEMMA or kind not in _BEYOND or node.keys() & _BEYOND[kind]:
            return None
        if kind == "object":
            return f'"{{" {self._members(node)} "}}"'
        items, least, most = node.get("items", True), node.get("minItems", 0), node.get("maxItems")
        if isinstance(items, list) or most == 0 or not self._has_values(items):
            return None
        item, limit = self._value(items), "" if most is None else int(most) - 1
        more = f'("," {item}){{{max(int(least) - 1, 0)},{limit}}}' if limit != 0 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, node: Schema) -> str:
        """Text as it is, without quotes or escapes."""
        rules, is_xml = self._rules, self._syntax is Syntax.XML
        self._check(node.keys() & _BEYOND["string"])
        conditions = [ANY_TEXT, without(PARAMETER_CLOSE if is_xml else GEMMA_QUOTE)]
        if (values := listed_values(node)) is not None:
            conditions.append(" | ".join(json.dumps(v) for v in values if isinstance(v, str)))
        if node.keys() & {"minLength", "maxLength"}:
            least, most = node.get("minLength", 0), node.get("maxLength")
            conditions.append(f"/(?s:.{{{int(least)},{'' if most is None else int(most)}}})/")
        if "pattern" in node:
            conditions.append(_found_anywhere(node["pattern"]))
        if node.get("format") in _FORMATS:
            conditions.append(f"/{regex_to_lark(_FORMATS[node['format']], 'd')}/")
        else:
            self._check(node.keys() & {"format"})
        text = " & ".join(f"({condition})" for condition in conditions)
        if is_xml:
            return rules.add(f"({text}) {json.dumps(_XML_END)}", is_terminal=True)
        quote = rules.literal(GEMMA_QUOTE)
        if GEMMA_QUOTE in rules.tag_ids:
            return f"{quote} {rules.add(text, is_terminal=True)} {quote}"
        return rules.add(f"{quote} ({text}) {quote}", is_terminal=True)

    def _json(self, schema: Schema) -> str:
        moved = _with_moved_references(schema)
        if '"$ref"' in json.dumps(moved):
            moved["$defs"] = {"parameters": _with_moved_references(self._root)}
        return self._rules.add(json_expression(moved, lenient=not self._strict))


def _spell_key(key: str) -> str:
    is_plain = key and key == key.strip() and all(map(KEY_CHARACTER.match, key))
    return key if is_plain else json.dumps(key, ensure_ascii=False)


def _found_anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a text, but a grammar's must match all of it."""
    branches, depth, start, is_in_class, is_escaped = [], 0, 0, False, False
    for index, character in enumerate(pattern):
        if is_escaped or character == "\\":
            is_escaped = not is_escaped
        elif is_in_class or character == "[":
            is_in_class = character != "]"
        elif character == "|" and not depth:
            branches.append(pattern[start:index])
            start = index + 1
        else:
            depth += (character == "(") - (character == ")")
    whole = []
    for branch in [*branches, pattern[start:]]:
        is_at_end = branch.replace("\\\\", "").replace("\\$", "\\").endswith("$")
        head = branch[1:] if branch.startswith("^") else "(?s:.*)" + branch
        whole.append(head[:-1] if is_at_end else head + "(?s:.*)")
    return f"/{regex_to_lark('|'.join(whole), 'dw')}/"


def _with_moved_references(node: Any) -> Any:
    """A part of the schema is compiled alone, and finds the whole under `_ROOT`."""
    if isinstance(node, list):
        return list(map(_with_moved_references, node))
    if not isinstance(node, dict):
        return node
    moved = {key: _with_moved_references(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = _ROOT + reference[1:]
    return moved
