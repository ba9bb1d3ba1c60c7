"""What clients send beside the question changes no prompt."""

import base64
import json
import random

import pytest

from dynamo_mm.serving.body import load_json
from tests.api.client import CLOCK, data_url, image_part, picture, text_part, user
from tests.api.scripted import scripted_server

LABELS = {"id": "lc_1", "cache_control": {"type": "ephemeral"}}
PAGE = "https://app.example"


def tokens(prompt):
    return prompt.token_ids.tolist(), [item.identifier for item in prompt.items]


def responses_prompt(server, **body):
    assert server.client.raw("/v1/responses", body).status == 200
    return server.backend.generations[-1].prompt


def test_labels_and_hints_change_no_prompt(scripted):
    parts = [image_part(picture(0)), text_part("What?")]
    plain = scripted.prompt_for(user(parts), tools=[CLOCK])
    messages = [{"role": "user", "content": [part | LABELS for part in parts], **LABELS}]
    tool = CLOCK | LABELS | {"function": CLOCK["function"] | LABELS}
    hints = {
        "store": True,
        "service_tier": "flex",
        "prediction": {"type": "content", "content": ""},
    }
    assert tokens(scripted.prompt_for(messages, tools=[tool], **hints)) == tokens(plain)

    hints = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    labelled = user([{"type": "input_text", "text": "What?", **LABELS}])
    prompt = responses_prompt(scripted, input=labelled, **hints)
    assert tokens(prompt) == tokens(scripted.prompt_for("What?"))


def test_an_image_in_a_file_part_is_that_image(scripted):
    url = data_url(picture(0))
    expected = tokens(scripted.prompt_for(user([image_part(picture(0))])))
    for data in (url, url.partition(",")[2]):
        file = {"file_data": data, "filename": "a.png"}
        assert tokens(scripted.prompt_for(user([{"type": "file", "file": file}]))) == expected
        content = [{"type": "input_file", **file}]
        assert tokens(responses_prompt(scripted, input=user(content))) == expected
    text = {"type": "file", "file": {"file_data": base64.b64encode(b"words").decode()}}
    refusal = scripted.client.raw("/v1/chat/completions", {"messages": user([text])})
    assert (refusal.status, refusal.json()["error"]["param"]) == (400, "messages[0].content[0]")


def test_half_an_emoji_is_a_replacement_character(scripted_for):
    server = scripted_for("thinker")

    def prompt(half):
        function = {"name": "clock", "arguments": json.dumps({"a": half})}
        called = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
        body = {"messages": [*user(f"cut {half}"), called, *user("?")], "tools": [CLOCK]}
        assert server.client.raw("/v1/chat/completions", body).status == 200
        return tokens(server.backend.generations[-1].prompt)

    assert prompt("\ud83d") == prompt("\ude00") == prompt("\ufffd") != prompt("😀")


def test_only_lone_halves_are_replaced():
    draw = random.Random(0)
    for _ in range(3000):
        text = "".join(draw.choices(["\ud83d", "\ude00", "\\", "ud83d", '"', "a", "😀"], k=6))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert load_json(json.dumps(text).encode()) == expected


def preflight(server, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    return server.client.raw("/v1/chat/completions", None, headers, "OPTIONS")


def test_no_page_may_call_by_default(scripted):
    assert "Access-Control-Allow-Origin" not in preflight(scripted, PAGE).headers


def test_a_page_cannot_get_in_by_pointing_its_name_at_this_machine(scripted, checkpoint):
    def status(server, host, path="/v1/models", **headers):
        return server.client.raw(path, None, {"Host": host, **headers}).status

    for host in ("evil.example:80", "localhost.evil.example:8000", "127.0.0.1.Evil.example:1"):
        assert status(scripted, host) == status(scripted, host, "/metrics") == 403
    own = ("LOCALHOST:1", "[::1]:1", "10.0.0.1:1", "box:1", "host.docker.internal:1")
    for host in (*own, "behind-a-proxy.example", ""):
        assert status(scripted, host) == 200
    with scripted_server(checkpoint("llama"), allowed_origins=(PAGE,)) as server:
        assert (status(server, "app.example:1"), status(server, "evil.example:1")) == (200, 403)
    with scripted_server(checkpoint("llama"), api_key="k") as server:
        assert status(server, "any.example:1", Authorization="Bearer k") == 200


def test_a_page_cannot_load_a_model_by_naming_it_as_a_picture(scripted):
    for site, status in {"cross-site": 403, "same-origin": 200, "none": 200}.items():
        assert (
            scripted.client.raw("/v1/models/tiny", None, {"Sec-Fetch-Site": site}).status == status
        )
    assert scripted.client.raw("/", None, {"Sec-Fetch-Site": "cross-site"}).status == 200


@pytest.mark.parametrize("allowed", [PAGE, "*"])
def test_a_listed_page_can_read_answers_streams_and_errors(checkpoint, allowed):
    with scripted_server(checkpoint("llama"), allowed_origins=(allowed,), api_key="k") as server:
        asked = preflight(server, PAGE)
        assert (asked.status, asked.headers["Access-Control-Allow-Origin"]) == (204, allowed)
        assert "authorization" in asked.headers["Access-Control-Allow-Headers"]
        for key, stream, status in (("k", False, 200), ("k", True, 200), ("no", False, 401)):
            headers = {"Origin": PAGE, "Authorization": f"Bearer {key}"}
            reply = server.client.raw("/v1/completions", {"prompt": "a", "stream": stream}, headers)
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, allowed)
        other = preflight(server, PAGE + ".evil.example").headers
        assert ("Access-Control-Allow-Origin" in other) == (allowed == "*")


def test_names_a_template_and_its_defaults_can_be_given(checkpoint):
    settings = {
        "model_aliases": ("gpt-4o",),
        "chat_template": "{{ lead }}{% for m in messages %}{{ m.content }}{% endfor %}",
        "default_chat_template_kwargs": {"lead": "Q:"},
    }
    with scripted_server(checkpoint("llama"), **settings) as server:
        assert [model.id for model in server.client.openai.models.list()] == ["tiny", "gpt-4o"]
        assert server.prompt_text("Hi", model="gpt-4o") == "Q:Hi"
        assert server.prompt_text("Hi", chat_template_kwargs={"lead": "A:"}) == "A:Hi"
