import shutil
from contextlib import ExitStack
from functools import cache

import pytest
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.api.call_styles import STYLES
from tests.api.scripted import scripted_server
from tests.support.tiny_models import FAMILIES, build_tiny

_TURN = "<|im_start|>{{ m.role }}\n{{ CONTENT }}CALLS<|im_end|>\n"
_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_PROMPT = "<|im_start|>assistant{{ '\\n' }}"
# By name: the family whose weights it takes, its template, and the tokens that it adds.
VARIANTS = {
    # As Qwen3: reads only strings, skips late system messages, and has tokens for its tags.
    "thinker": (
        "qwen3",
        _TOOLS
        + "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
        + _TURN.replace("CONTENT", "m.content if m.content is string").replace(
            "CALLS",
            "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
            "{% endfor %}",
        )
        + "{% endif %}{% endfor %}{{ note }}"
        + _PROMPT
        + "{% if enable_thinking is true %}<think>\n"
        "{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    # Reads only lists, trims each part, and has neither a system role nor tools.
    "lists_only": (
        "llama",
        "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
        "{{ raise_exception('unknown role') }}{% endif %}"
        + _TURN.replace(
            "CONTENT", "m.content | map(attribute='text') | map('trim') | join"
        ).replace("CALLS", "")
        + "{% endfor %}"
        + _PROMPT,
        [],
    ),
    # As LLaVA-NeXT: puts a user's images first, and of other roles reads only the first part.
    "images_first": (
        "llava_next",
        "{% for m in messages %}{% if m.role == 'user' %}Q: "
        "{{ '<image>\n' * (m.content | selectattr('type', 'eq', 'image') | list | length) }}"
        "{{ m.content | selectattr('type', 'eq', 'text') | join(' ', 'text') }}"
        "{% else %}{{ ' A: ' + m.content[0].text }}{% endif %}{% endfor %}",
        [],
    ),
}
_CONTENTS = {
    "gemma": "{{ '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' "
    "if m.reasoning_content }}{{ m.content }}",
    "mistral_args": "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% endfor %}{% endif %}",
}


def _variant(body, tokens=(), tools=_TOOLS):
    turn = _TURN.replace("{{ CONTENT }}CALLS", body)
    template = tools + "{% for m in messages %}" + turn + "{% endfor %}" + _PROMPT
    return "llama", template, [AddedToken(token, special=True) for token in tokens]


def _with_calls(template, content="{{ m.content }}"):
    return content + "{% if m.tool_calls %}" + template + "{% endif %}"


VARIANTS |= {
    name: _variant(
        _with_calls(style.template, _CONTENTS.get(name, "{{ m.content }}")), style.tokens
    )
    for name, style in STYLES.items()
}
_HERMES = STYLES["hermes"].template
VARIANTS |= {
    # As Llama 3.
    "one_call": _variant(
        _with_calls("{{ raise_exception('one call') if m.tool_calls[1:] }}" + _HERMES)
    ),
    # As Gemma 4: the results, and then the text, go into the turn of their calls.
    "text_last": _variant(
        _with_calls(
            _HERMES + "{{ messages | selectattr('role', 'eq', 'tool') | join(' ', 'content') }}", ""
        )
        + "{{ m.content if m.role != 'tool' }}"
    ),
    # As Mistral Nemo, it writes the system message only into a question that ends the chat. As
    # Qwen3-Coder, it takes every tool to have parameters.
    "forgetful": _variant(
        _with_calls(
            _HERMES,
            "{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' "
            "and messages[0].role == 'system' }}{{ m.content if m.role != 'system' }}",
        ),
        tools="{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.type }}"
        "{% endfor %}",
    ),
    # As Gemma 3 and Mistral Small 3.1, which know no tools.
    "alternating": _variant(
        "{{ raise_exception('roles alternate') if m.role == 'tool' "
        "or loop.previtem and loop.previtem.role == m.role }}{{ m.content }}",
        ["[TOOL_CALLS]"],
        tools="",
    ),
}


assert not VARIANTS.keys() & {*FAMILIES}, "a variant would hide the family of its name"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny checkpoint's folder, by family or by the name of a variant."""

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        if name not in VARIANTS:
            return build_tiny(name, folder)
        family, template, tokens = VARIANTS[name]
        shutil.copytree(build(family), folder, dirs_exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = template
        tokenizer.add_tokens(tokens)
        tokenizer.save_pretrained(folder)
        if tokens:
            model = AutoModelForCausalLM.from_pretrained(folder)
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            model.save_pretrained(folder)
        return folder

    return build


@pytest.fixture(scope="session")
def scripted_for(checkpoint):
    with ExitStack() as stack:
        start = cache(lambda name: stack.enter_context(scripted_server(checkpoint(name))))

        def fresh(name):
            server = start(name)
            server.backend.say("ok")
            return server

        yield fresh


@pytest.fixture
def scripted(scripted_for):
    return scripted_for("smolvlm")
