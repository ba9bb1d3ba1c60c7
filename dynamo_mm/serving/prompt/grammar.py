"""Writes the llguidance grammar that holds an answer to a format or to tool calls."""

import json
import re
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.ask import Constraint, Function, Tools
from dynamo_mm.serving.body import load_json
from dynamo_mm.serving.output.markup import CallFormat, Calls, Syntax, Thinking, ThoughtFormat
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.prompt.argument_grammar import ArgumentGrammar
from dynamo_mm.serving.prompt.closed_schema import closed
from dynamo_mm.serving.prompt.lark import Rules, json_expression
from dynamo_mm.serving.prompt.plain_schema import plain

_MAX_CHARACTERS = 1_000_000
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_EMPTY_KEYWORDS = {"type", "properties", "required", "title", "description"}


def allowed_calls(tools: Tools, call_format: CallFormat) -> Calls | None:
    functions, choice = list(tools.offered), tools.choice
    if len({function.name for function in functions}) < len(functions):
        raise RequestError("Two tools have the same name.", param="tools")
    if isinstance(choice, Function):
        named = [function for function in functions if function.name == choice.name]
        if not named:
            raise RequestError(
                f"tool_choice names {choice.name}, which is not among the tools. This server "
                "runs no tools of its own.",
                param="tool_choice",
            )
        return Calls(call_format, named, required=True, several=False)
    if not functions:
        if choice == "required":
            raise RequestError("tool_choice is required, but there are no tools.", param="tools")
        return None
    return Calls(call_format, functions, choice == "required", tools.several)


class GrammarWriter:
    def __init__(self, vocabulary: Vocabulary, thought: ThoughtFormat) -> None:
        self._thought = thought
        self._tokenizer = vocabulary.grammar_tokenizer
        self._tag_ids = vocabulary.tag_ids
        self._fault = lru_cache(maxsize=64)(self._find_fault)

    def write(
        self, constraint: Constraint | None, calls: Calls | None, thinking: Thinking
    ) -> str | None:
        """Return a grammar that compiles, or None if any text will do. This can take a second."""
        rules = Rules(self._tag_ids)
        answers = []
        if constraint:
            rules["formatted"] = _expression(constraint)
            self._check(f"start: {rules['formatted']}", constraint.param)
            if not (calls and calls.required):
                answers.append("formatted")
        if calls:
            if not (constraint or calls.required or calls.format.opening):
                return None  # without a tag, the start of a call looks like any other text
            answers += self._calls(calls, rules, after_text=not (constraint or calls.required))
        rules["answer"] = " | ".join(answers)
        start = "answer"
        if thinking is not Thinking.NEVER:
            thought = rules.text_through(self._thought.closing, "thought") + r" /\n{1,2}/?"
            if thinking is Thinking.MAYBE:
                thought = f"({rules.literal(self._thought.opening)} {thought})?"
            start = f"{thought} answer"
        lark = "\n".join(f"{name}: {body}" for name, body in {"start": start, **rules}.items())
        self._check(lark, constraint.param if constraint and not calls else "tools")
        return LLMatcher.grammar_from_lark(lark)

    def _calls(self, calls: Calls, rules: Rules, *, after_text: bool) -> list[str]:
        form = calls.format
        _check_length(json.dumps([function.parameters for function in calls.functions]), "tools")
        options = [
            f"{rules.literal(form.header(function.name))} {self._arguments(function, form, rules)}"
            for function in calls.functions
        ]
        rules["call"] = f"({' | '.join(options)}) {rules.literal(form.ending)}"
        opening, closing = rules.literal(form.opening), rules.literal(form.closing)
        between = rules.literal(form.between or "")
        several = calls.several and form.between is not None
        if form.is_list:
            more = f"({between} call)*" if several else ""
            body = f'("[" | " [") call {more} "]" {closing}'
        else:
            more = f"({between} {opening} call {closing})*" if several else ""
            body = f"call {closing} {more}"
        if closing:  # Nemotron ends the line, which must not bind it to another call
            body += r' "\n"?'
        if not after_text:
            return [f"{opening} {body}"]
        return ["TEXT", f"{rules.text_through(form.opening, 'text')} {body}"]

    def _arguments(self, function: Function, form: CallFormat, rules: Rules) -> str:
        schema = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
        if (
            schema.get("properties") == {}
            and schema.keys() <= _EMPTY_KEYWORDS
            and not schema.get("required")
        ):
            schema |= _NO_PARAMETERS
        if schema["type"] != "object":
            raise RequestError(
                f"The parameters of {function.name} must have the type object.", param="tools"
            )
        schema = closed(plain(schema, "tools", lenient=not function.strict))
        expression = json_expression(schema, lenient=not function.strict)
        if form.syntax is Syntax.JSON:
            return rules.add(expression)
        self._check(f"start: {expression}", "tools")  # what follows takes the schema to be sound
        return ArgumentGrammar(rules, form.syntax, schema, strict=bool(function.strict)).write()

    def _check(self, lark: str, param: str) -> None:
        _check_length(lark, param)
        if fault := self._fault(lark):
            raise RequestError(f"{param} cannot be enforced: {fault}", param=param)

    def _find_fault(self, lark: str) -> str:
        limits = LLParserLimits(verbose_errors=False)
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # a pattern that matches nothing fails only here
        # The lines that quote our own grammar would mean nothing to the client.
        message = re.split(r"\n\s*\d+ \| ", matcher.get_error())[0]
        return " ".join(re.sub(r"at \d+\(\d+\): ", "", message).split())[:400]


def _expression(constraint: Constraint) -> str:
    value = constraint.value
    if constraint.kind == "regex":
        return f"/{regex_to_lark(value, 'd')}/" if value else '""'
    if constraint.kind == "choice":
        # As one terminal, thousands of choices cost the parser a single item.
        return "CHOICE\nCHOICE: " + " | ".join(map(json.dumps, value))
    if isinstance(value, str):
        _check_length(value, constraint.param)
        try:
            value = load_json(value.encode())
        except ValueError:
            value = None
    if not isinstance(value, dict):
        raise RequestError(f"{constraint.param} is not a JSON schema.", param=constraint.param)
    _check_length(json.dumps(value), constraint.param)
    return json_expression(closed(plain(value, constraint.param, lenient=False)), lenient=False)


def _check_length(text: str, param: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise RequestError(f"{param} is over {_MAX_CHARACTERS} characters long.", param=param)
