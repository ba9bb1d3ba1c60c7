"""A model's chat template, and what it can and cannot write.

Templates drop what they do not expect without a word: lists, strings, media in some roles, a
second system message. So each form is tried once, at start-up, and only those that came through
are used.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from dynamo_mm.config.chat_template import template_variables
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.ask import EFFORTS
from dynamo_mm.serving.output.markup import (
    CALL_FORMATS,
    MISTRAL_ID,
    THINK_TAGS,
    THOUGHT_FORMATS,
    CallFormat,
    Thinking,
    format_to_teach,
)
from dynamo_mm.serving.prompt import rewrites
from dynamo_mm.serving.prompt.conversation import Slot, Turn

Rewrite = Callable[[list[Turn]], list[Turn]]

_SUPPLIED = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
_FIRST, _SECOND = "1029384756", "5647382910"
_USER = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "!"}
_NAME, _ID = "probe", "123456789"
_FUNCTION = {"name": _NAME, "arguments": {"a": 1}}
_ONE_CALL = {"id": _ID, "type": "function", "function": _FUNCTION}
_CALL = {"role": "assistant", "content": "", "tool_calls": [_ONE_CALL]}
_RESULT = {"role": "tool", "content": _FIRST, "tool_call_id": _ID}
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": {"name": _SECOND, **_TOOL_DEFAULTS}}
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
        # The names that a client may set through `chat_template_kwargs`.
        self.variables = template_variables(source) - _SUPPLIED - {*tokenizer.special_tokens_map}
        thoughts = [f for f in THOUGHT_FORMATS if f.opening in source or f.closing in source]
        self.reasons = bool(thoughts)
        self.thought_format = thoughts[0] if thoughts else THINK_TAGS
        self._forms = {role: self._probe_role(role, markers) for role in _AROUND_ROLE}
        self._media_texts = {**markers, **self._forms["user"].media}
        own_format = self._probe_call_format()
        self._takes_tools = own_format is not None
        self.call_format = own_format or format_to_teach({*tokenizer.get_added_vocab()})
        # Llama writes the tools into the first message, which it then reads only as a string.
        self._forms_with_tools = self._forms | {
            "user": self._probe_role("user", markers, tools=[_TOOL])
        }
        self._system_rewrites = self._probe_system_rewrites()
        self._order_rewrites = self._probe_order_rewrites()
        self._call_rewrites = self._probe_call_rewrites() if self._takes_tools else []
        self._efforts = self._probe_efforts() if "reasoning_effort" in self.variables else []
        bare_tool = _TOOL | {"function": {"name": _SECOND}}
        self._takes_bare_tools = bool(self._try([_USER], tools=[bare_tool]))
        self._takes_thought_parts = self._probe_thought_parts()

    def render(self, turns: list[Turn], tools: list[dict[str, Any]], **options: Any) -> str:
        for rewrite in self._system_rewrites:
            turns = rewrite(turns)
        if not self._takes_tools:
            role = "system" if self._takes("system") else "user"
            turns, tools = rewrites.spell_out_tools(turns, tools, role, self.call_format), []
        for rewrite in self._order_rewrites + self._call_rewrites:
            turns = rewrite(turns)
        if not self._takes_bare_tools:
            tools = [tool | {"function": _with_defaults(tool["function"])} for tool in tools]
        forms = self._forms_with_tools if tools else self._forms
        messages = [
            {"role": turn.role, "content": self._content(turn, forms[turn.role]), **turn.fields}
            for turn in turns
        ]
        try:
            return self._apply(messages, tools=tools or None, **options)
        except Exception as error:  # a template is a program, and the messages are its input
            reason = str(error).partition("\n")[0][:300]
            raise RequestError(
                f"The model's chat template refused these messages: {reason}", param="messages"
            ) from None

    def effort_options(self, effort: str) -> dict[str, Any]:
        """The nearest effort that it takes, and the higher of two. Only `none` means off."""
        options: dict[str, Any] = {}
        if "enable_thinking" in self.variables:
            options["enable_thinking"] = effort != "none"
        if taken := [each for each in self._efforts if each != "none" or effort == "none"]:
            wanted = EFFORTS.index(effort) + 0.1
            options["reasoning_effort"] = min(taken, key=lambda e: abs(EFFORTS.index(e) - wanted))
        if effort == "none" and self.reasons and not options:
            raise RequestError("This model always thinks.", param="reasoning_effort")
        return options

    def thinking(self, prompt: str) -> Thinking:
        ending, thought = prompt[-64:].rstrip(), self.thought_format
        if not self.reasons or ending.endswith(thought.closing):
            return Thinking.NEVER
        return Thinking.OPEN if ending.endswith(thought.opening) else Thinking.MAYBE

    def _takes(self, role: str) -> bool:
        return self._forms[role].strings or self._forms[role].lists or self._forms[role].single

    def _content(self, turn: Turn, forms: _Forms) -> str | list[dict[str, str]]:
        if not self._takes(turn.role):
            raise RequestError(f"This model takes no {turn.role} messages.", param="messages")
        parts = [
            self._media_texts[part.modality]
            if isinstance(part, Slot) and part.modality not in forms.media
            else part
            for part in turn.parts
        ]
        thought = self._takes_thought_parts and turn.fields.get("reasoning_content")
        thoughts = [_thought(thought)] if thought and turn.role == "assistant" else []
        if forms.strings and not thoughts and (turn.is_string or not forms.lists):
            return "\n".join(parts)
        if not forms.lists:
            return [*thoughts, _text("\n".join(parts))]
        return thoughts + [_text(p) if isinstance(p, str) else {"type": p.modality} for p in parts]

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

    def _keeps(self, *messages: dict[str, Any]) -> bool:
        """Whether it writes a chat in this order, with the texts that the probes look for."""
        sent = [
            m if self._forms[m["role"]].strings else m | {"content": [_text(m["content"])]}
            for m in messages
        ]
        text = self._attempt(sent, add_generation_prompt=True)
        return bool(text) and all(m["content"] in text for m in messages)

    def _probe_efforts(self) -> list[str]:
        options = {"enable_thinking": True, "add_generation_prompt": True}
        return [each for each in EFFORTS if self._try([_USER], reasoning_effort=each, **options)]

    def _probe_system_rewrites(self) -> list[Rewrite]:
        if not self._takes("system"):
            return [partial(rewrites.system_as_user, start=0)]
        system = _said("system", _SECOND)
        chats: list[list[Any]] = [
            [_said("system"), system, _USER],
            [_USER, system],
            [_USER, _ANSWER, system, _USER],
        ]
        if self._takes_tools:
            chats.append([_USER, _CALL, _RESULT, system])
        if all(self._keeps(*chat) for chat in chats):
            return []
        return [rewrites.join_opening_system_turns, partial(rewrites.system_as_user, start=1)]

    def _probe_order_rewrites(self) -> list[Rewrite]:
        """Each rewrite, with a chat that needs none if the template writes it."""
        probes: list[tuple[Rewrite, list[Any]]] = [
            (rewrites.drop_empty_answers, [_USER, _said("assistant", ""), _USER]),
            (rewrites.open_with_question, [_ANSWER, _USER]),
            (partial(rewrites.join_neighbours, role="user"), [_said("user"), _USER]),
            (
                partial(rewrites.join_neighbours, role="assistant"),
                [_USER, _said("assistant"), _ANSWER, _USER],
            ),
        ]
        if self._takes("system"):
            probes.append((rewrites.have_a_question, [_said("system")]))
        if self._takes_tools:
            probes.append((rewrites.questions_into_results, [_USER, _CALL, _RESULT, _USER]))
        return [rewrite for rewrite, chat in probes if not self._keeps(*chat)]

    def _probe_call_format(self) -> CallFormat | None:
        history = self._try([_USER, _CALL, _RESULT], tools=[_TOOL])
        if _SECOND not in history or not self._takes("tool"):
            return None
        history = _without_spaces(history).replace(MISTRAL_ID + _ID, "")
        starts = {_without_spaces(form.start(_NAME)): form for form in CALL_FORMATS.values()}
        return next((form for start, form in starts.items() if start in history), None)

    def _probe_call_rewrites(self) -> list[Rewrite]:
        def written(change: dict[str, Any], id_: str = _ID) -> str:
            return self._try([_USER, _CALL | change, _RESULT | {"tool_call_id": id_}])

        long_id = "call_" + _ID
        beside_calls = written({"content": _SECOND})
        system = {"role": "system", "content": _SECOND}
        needs = {
            rewrites.system_in_last_question: self._takes("system")
            and _SECOND not in self._try([system, _USER, _CALL, _RESULT]),
            rewrites.shorten_call_ids: not written(
                {"tool_calls": [_ONE_CALL | {"id": long_id}]}, long_id
            ),
            rewrites.arguments_as_objects: not written(
                {"tool_calls": [_ONE_CALL | {"function": _FUNCTION | {"arguments": "{"}}]}
            ),
            rewrites.one_call_per_turn: not written({"tool_calls": [_ONE_CALL] * 2}),
            rewrites.text_before_calls: beside_calls.find(_SECOND) > beside_calls.find(_FIRST),
        }
        return [rewrite for rewrite, is_needed in needs.items() if is_needed]

    def _probe_thought_parts(self) -> bool:
        """Mistral reads earlier reasoning from a part of the content, and not from a field."""
        answer = {"role": "assistant", "content": "!", "reasoning_content": _FIRST}
        in_parts = {"role": "assistant", "content": [_thought(_FIRST), _text("!")]}
        wanted = self.thought_format.opening + _FIRST
        return wanted in self._attempt([_USER, in_parts]) and _FIRST not in self._try(
            [_USER, answer]
        )

    def _probe_role(self, role: str, markers: Mapping[str, str], **options: Any) -> _Forms:
        before, after = _AROUND_ROLE[role]

        def written(content: Any) -> str:
            message = {"role": role, "content": content, "tool_call_id": _ID}
            return self._attempt([*before, message, *after], **options)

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


def _said(role: str, text: str = _FIRST) -> dict[str, str]:
    return {"role": role, "content": text}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _thought(text: str) -> dict[str, str]:
    return {"type": "thinking", "thinking": text}


def _with_defaults(function: dict[str, Any]) -> dict[str, Any]:
    return {"name": function["name"], **_TOOL_DEFAULTS, **function}


def _without_spaces(text: str) -> str:
    return "".join(text.split())
