"""Each family's calls as its published template spells them, and a small template that does too."""

from dataclasses import dataclass

ARGUMENTS = {"city": "東京", "hourly": True}
_JSON = '{"city": "東京", "hourly": true}'
_EACH = "{% for c in m.tool_calls %}CALL{% endfor %}"
_LIST = "[{% for c in m.tool_calls %}CALL{{ ', ' if not loop.last }}{% endfor %}]"
_OBJECT = "{{ c.function | tojson }}"
_OBJECTS = f'[{{"name": "weather", "arguments": {_JSON}}}, {{"name": "clock", "arguments": {{}}}}]'
_PYTHON = _LIST.replace(
    "CALL",
    "{{ c.function.name }}({% for k, v in c.function.arguments.items() %}"
    "{{ k }}={{ v | tojson if v is string else v }}{{ ', ' if not loop.last }}{% endfor %})",
)
_PYTHON_CALLS = '[weather(city="東京", hourly=True), clock()]'
_SHORT_IDS = "{{ raise_exception('ids have nine characters') if c.id | length != 9 }}"


@dataclass(frozen=True)
class Style:
    text: str  # a call of weather with ARGUMENTS, and one of clock
    template: str  # writes the calls of the message `m`
    tokens: tuple[str, ...] = ()


STYLES = {
    "hermes": Style(
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
        _EACH.replace(
            "CALL", "{{ '\n' if not loop.first }}<tool_call>\nCALL\n</tool_call>"
        ).replace("CALL", _OBJECT),
    ),
    "xml": Style(
        "<tool_call>\n<function=weather>\n<parameter=city>\n東京\n</parameter>\n"
        "<parameter=hourly>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>\n",
        _EACH.replace(
            "CALL",
            "<tool_call>\n<function={{ c.function.name }}>\n"
            "{% for k, v in c.function.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>\n",
        ),
        ("<tool_call>", "</tool_call>"),
    ),
    "nemotron": Style(
        f"<TOOLCALL>{_OBJECTS}</TOOLCALL>",
        f"<TOOLCALL>{_LIST.replace('CALL', _OBJECT)}</TOOLCALL>",
    ),
    "mistral_args": Style(
        f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]clock[ARGS]{{}}",
        _EACH.replace(
            "CALL", "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
        ),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "mistral_list": Style(
        f"[TOOL_CALLS]{_OBJECTS}",
        "[TOOL_CALLS]" + _LIST.replace("CALL", _SHORT_IDS + _OBJECT),
        ("[TOOL_CALLS]",),
    ),
    "gemma": Style(
        '<|tool_call>call:weather{city:<|"|>東京<|"|>,hourly:true}<tool_call|>'
        "<|tool_call>call:clock{}<tool_call|>",
        _EACH.replace(
            "CALL",
            "<|tool_call>call:{{ c.function.name + '{' }}"
            "{% for k, v in c.function.arguments.items() %}"
            """{{ k }}:{{ '<|"|>' + v + '<|"|>' if v is string else v | tojson }}"""
            "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>",
        ),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "tagged_python": Style(
        f"<|tool_call_start|>{_PYTHON_CALLS}<|tool_call_end|>",
        f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "llama_python": Style(_PYTHON_CALLS, _PYTHON),
    "llama_json": Style(
        f'{{"name": "weather", "parameters": {_JSON}}}{{"name": "clock", "parameters": {{}}}}',
        _EACH.replace(
            "CALL", "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}"
        ),
    ),
}
