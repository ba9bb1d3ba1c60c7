"""Ordinary chats reach templates that guard their input, as the families' published ones do."""

import random

import pytest
from transformers import AutoTokenizer

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.ask import EFFORTS, Call, Utterance
from dynamo_mm.serving.prompt.conversation import turns_of
from dynamo_mm.serving.prompt.template import ChatTemplate
from tests.api.call_styles import STYLES
from tests.api.client import CLOCK

TURNS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if m.tool_calls %}CALLS{% endif %}{% endfor %}"
)
ONLY_FIRST = "{{ raise_exception('late') if 'system' in messages[1:] | map(attribute='role') }}"
TAKE_TURNS = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)
NO_SILENCE = (
    "{% for m in messages if m.role == 'assistant' and not (m.content or m.tool_calls) %}"
    "{{ raise_exception('empty') }}{% endfor %}"
)
A_QUERY = "{{ raise_exception('no query') if 'user' not in messages | map(attribute='role') }}"
TWO_ROLES = (
    "{% for m in messages if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('role') }}{% endfor %}"
)
GUARDED = {
    "qwen3.5": ONLY_FIRST + A_QUERY + TURNS.replace("CALLS", STYLES["xml"].template),
    "ministral3": ONLY_FIRST
    + TAKE_TURNS
    + NO_SILENCE
    + TURNS.replace("CALLS", STYLES["mistral_args"].template),
    "gemma2": TWO_ROLES + TAKE_TURNS + TURNS.replace("CALLS", ""),
}
LAX = TURNS.replace("CALLS", STYLES["hermes"].template)


@pytest.fixture(scope="module")
def template_of(checkpoint):
    def build(source):
        tokenizer = AutoTokenizer.from_pretrained(checkpoint("llama"))
        tokenizer.chat_template = source
        return ChatTemplate(tokenizer, {})

    return build


def random_chat(draw):
    for number in range(draw.randint(1, 7)):
        kind = draw.choice(["system", "developer", "user", "user", "assistant", "empty", "call"])
        if kind == "call":
            arguments = draw.choice(['{"a": 1}', '{"a": "cut', ""])
            yield Utterance("assistant", f"({number})", calls=[Call("c", "clock", arguments)])
            yield Utterance("tool", f"(result {number})", call_id="c")
        else:
            yield Utterance("assistant") if kind == "empty" else Utterance(kind, f"({number})")


@pytest.mark.parametrize("family", GUARDED)
def test_any_order_of_messages_is_written_whole_and_in_order(template_of, family):
    template, draw = template_of(GUARDED[family]), random.Random(0)
    for _ in range(400):
        chat = list(random_chat(draw))
        text = template.render(turns_of(chat), draw.choice([[], [CLOCK]]))
        places = [text.index(each.content) for each in chat if each.content]
        assert places == sorted(places), chat


def test_a_chat_is_changed_only_where_its_template_needs_it(template_of):
    chat = [
        Utterance("user", "A"),
        Utterance("user", "B"),
        Utterance("assistant", calls=[Call("c", "clock", "")]),
        Utterance("tool", "C", call_id="c"),
        Utterance("system", "D"),
    ]
    for source, start, end in (
        (LAX, "<user>A<user>B<assistant>", "<tool>C<system>D"),
        (GUARDED["qwen3.5"], "<user>A<user>B<assistant>", "<tool>C<user>D"),
        (GUARDED["ministral3"], "<user>A\n\nB<assistant>", "<tool>C\n\nD"),
    ):
        template = template_of(source)
        text = template.render(turns_of(chat), [])
        assert text.startswith(start) and text.endswith(end)
        assert text.startswith(template.render(turns_of(chat[:-1]), []))  # for the prefix cache


def only(*efforts):
    return (
        "{{ raise_exception('effort') if reasoning_effort is defined and reasoning_effort not in "
        + f"{efforts} }}}}{{{{ reasoning_effort }}}}"
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (  # Qwen3.8
            "{% if enable_thinking is false %}off{% else %}"
            + only("low", "medium", "xhigh")
            + "{% endif %}",
            "off low low medium xhigh xhigh xhigh",
        ),
        (only("none", "high"), "none high high high high high high"),  # Mistral Small 4
        (only("low", "high"), "low low low high high high high"),
        ("{{ reasoning_effort }}", " ".join(EFFORTS)),
        ("{{ 'on' if enable_thinking else 'off' }}", "off on on on on on on"),
        ("same", "same same same same same same same"),
    ],
)
def test_an_effort_becomes_the_nearest_that_a_template_takes(template_of, source, expected):
    template = template_of(source + LAX)
    chat = [Utterance("user")]
    texts = [template.render(turns_of(chat), [], **template.effort_options(e)) for e in EFFORTS]
    assert [text.removesuffix("<user>") for text in texts] == expected.split()


def test_thinking_cannot_be_turned_off_without_a_switch(template_of):
    template = template_of(LAX + "<think>")
    assert template.effort_options("high") == {}
    with pytest.raises(RequestError, match="always thinks"):
        template.effort_options("none")
