"""A model's chat template, and what it can and cannot write.

Templates drop what they do not expect without a word: lists, strings, media in some roles, a
second system message. So each form is tried once, at start-up, and only those that came through
are used.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jinja2
import jinja2.meta

from dynamo_mm.errors import RequestError
from dynamo_mm.server.output.markup import (
    BARE_CALLS,
    TAGGED_CALLS,
    THINK_CLOSE,
    THINK_OPEN,
    Thinking,
)
from dynamo_mm.server.prompt.conversation import (
    Slot,
    Turn,
    join_opening_system_turns,
    spell_out_tools,
)

_FIRST, _SECOND = "1029384756", "5647382910"
_USER = {"role": "user", "content": "?"}
_FUNCTION: dict[str, Any] = {"name": "probe", "arguments": {"a": 1}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": _FUNCTION}],
}
_TOOL = {"type": "function", "function": {"name": _SECOND, "description": "", "parameters": {}}}
_AROUND_ROLE: dict[str, tuple[list[Any], list[Any]]] = {
    "system": ([], [_USER]),
    "user": ([], []),
    "assistant": ([_USER], [_USER]),
    "tool": ([_USER, _CALL], []),
}


@dataclass(frozen=True)
class _Forms:
    """The content that the template writes faithfully in one role."""

    strings: bool
    lists: bool
    single: bool  # a list of one text, where it reads no further
    media: Mapping[str, str]  # by modality, what it writes for a part


class ChatTemplate:
    def __init__(self, tokenizer: Any, markers: Mapping[str, str]) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.get_chat_template()
        self.variables = _variables(source) - {*tokenizer.special_tokens_map}
        self.reasons = THINK_OPEN in source or THINK_CLOSE in source
        self._forms = {role: self._probe_role(role, markers) for role in _AROUND_ROLE}
        self._media_texts = {**markers, **self._forms["user"].media}
        late_system = {"role": "system", "content": _FIRST}
        self._takes_late_system = _FIRST in self._try([_USER, late_system, _USER])
        history = self._try([_USER, _CALL], tools=[_TOOL])
        known = [form for form in (TAGGED_CALLS, BARE_CALLS) if form.write(**_FUNCTION) in history]
        self._takes_tools = bool(known) and _SECOND in history and self._takes("tool")
        self.call_format = known[0] if self._takes_tools else TAGGED_CALLS

    def render(self, turns: list[Turn], tools: list[dict[str, Any]], **options: Any) -> str:
        if not self._takes_late_system:
            turns = join_opening_system_turns(turns)
            if any(turn.role == "system" for turn in turns[1:]):
                raise RequestError(
                    "This model takes system and developer messages only at the start of a chat.",
                    param="messages",
                )
        if not self._takes_tools:
            turns = spell_out_tools(turns, tools, "system" if self._takes("system") else "user")
            tools = []
        messages = [{"role": t.role, "content": self._content(t), **t.fields} for t in turns]
        try:
            return self._apply(messages, tools=tools or None, **options)
        except Exception as error:  # a template is a program, and the messages are its input
            reason = str(error).partition("\n")[0][:300]
            raise RequestError(
                f"The model's chat template refused these messages: {reason}", param="messages"
            ) from None

    def thinking(self, prompt: str) -> Thinking:
        ending = prompt[-64:].rstrip()
        if not self.reasons or ending.endswith(THINK_CLOSE):
            return Thinking.NEVER
        return Thinking.OPEN if ending.endswith(THINK_OPEN) else Thinking.MAYBE

    def _takes(self, role: str) -> bool:
        return self._forms[role].strings or self._forms[role].lists or self._forms[role].single

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        if not self._takes(turn.role):
            raise RequestError(f"This model takes no {turn.role} messages.", param="messages")
        forms = self._forms[turn.role]
        parts = [
            self._media_texts[part.modality]
            if isinstance(part, Slot) and part.modality not in forms.media
            else part
            for part in turn.parts
        ]
        if forms.strings and (turn.is_string or not forms.lists):
            return "\n".join(parts)
        if not forms.lists:
            return [_text("\n".join(parts))]
        return [_text(part) if isinstance(part, str) else {"type": part.modality} for part in parts]

    def _apply(self, messages: list[Any], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _try(self, messages: list[Any], **options: Any) -> str:
        """What the template writes for strings and for lists, one after the other."""
        as_lists = [
            {**m, "content": [_text(m["content"])]} if isinstance(m["content"], str) else m
            for m in messages
        ]
        return self._attempt(messages, **options) + self._attempt(as_lists, **options)

    def _attempt(self, messages: list[Any], **options: Any) -> str:
        try:
            return self._apply(messages, **options)
        except Exception:  # any failure means that the template does not take this form
            return ""

    def _probe_role(self, role: str, markers: Mapping[str, str]) -> _Forms:
        before, after = _AROUND_ROLE[role]

        def written(content: Any) -> str:
            message = {"role": role, "content": content, "tool_call_id": "123456789"}
            return self._attempt([*before, message, *after])

        def between(*parts: dict[str, str]) -> str | None:
            text = written([_text(_FIRST), *parts, _text(_SECOND)])
            found = re.search(f"{_FIRST}(.*){_SECOND}", text, re.DOTALL)
            # A template that wants a string may print the list itself.
            return found[1] if found and "type" not in found[1] else None

        lists = between() is not None
        media = {}
        for name, marker in markers.items() if lists else ():
            part = {"type": name}
            if marker in (in_place := between(part) or ""):
                media[name] = in_place
            elif moved := re.search(re.escape(marker) + r"\n?", written([_text(_FIRST), part])):
                media[name] = moved[0]  # LLaVA was trained with a turn's images ahead of its text
        return _Forms(_FIRST in written(_FIRST), lists, _FIRST in written([_text(_FIRST)]), media)


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _variables(source: str) -> set[str]:
    """The names that a client may set through `chat_template_kwargs`."""
    source = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source)  # transformers' own tag
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    supplied = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
    return jinja2.meta.find_undeclared_variables(tree) - supplied
