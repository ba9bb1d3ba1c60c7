"""`truncation: "auto"` leaves out the oldest turns, and no more of them than it must."""

import re
from unittest.mock import create_autospec

import openai
import pytest

from dynamo_mm.media.pipeline import MediaPipeline
from dynamo_mm.serving.prompt.template import ChatTemplate
from tests.api.client import data_url, picture


def said(role, mark, length=300):
    return {"role": role, "content": f"({mark})" + "x" * length}


def step(number):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": f"(c{number})"}
    output = f"(r{number})" + "x" * 300
    return [call, {"type": "function_call_output", "call_id": "c", "output": output}]


def dialogue(turns):
    return [said(role, f"{role[0]}{n}") for n in range(turns) for role in ("user", "assistant")]


def kept(server, items, **options):
    server.client.openai.responses.create(model="tiny", input=items, truncation="auto", **options)
    prompt = server.backend.generations[-1].prompt
    text = server.backend.tokenizer.decode(prompt.token_ids)
    return re.findall(r"\((\w+)\)", text), prompt.length


def test_the_newest_turns_and_the_system_messages_stay(scripted_for):
    server, question = scripted_for("qwen2"), said("user", "last")
    assert kept(server, [*dialogue(2), question])[0] == ["u0", "a0", "u1", "a1", "last"]
    items = [*dialogue(3), said("developer", "rule", 0), *dialogue(30)[6:], question]
    marks, length = kept(server, items, instructions="(first)", max_output_tokens=1000)
    newest = [f"{role}{n}" for n in range(26, 30) for role in "ua"]
    assert marks == ["first", "rule", *newest, "last"]
    assert 4096 - 1000 - 660 < length <= 4096 - 1000
    assert server.backend.generations[-1].choices[0].max_tokens == 1000


def test_an_agent_keeps_its_task_and_each_call_with_its_result(scripted_for):
    items = [*dialogue(2), said("user", "task"), *(item for n in range(40) for item in step(n))]
    (task, *marks), _ = kept(scripted_for("qwen2"), items)
    assert task == "task" and len(marks) > 10
    assert marks == [f"{kind}{n}" for n in range(40 - len(marks) // 2, 40) for kind in "cr"]


def test_a_last_turn_is_never_cut(scripted_for):
    server = scripted_for("qwen2")
    long = [*dialogue(2), said("user", "last", 3900)]
    assert kept(server, long, max_output_tokens=9000)[0] == ["last"]
    with pytest.raises(openai.BadRequestError) as caught:
        kept(server, [*dialogue(2), said("user", "last", 5000)])
    assert caught.value.code == "context_length_exceeded"


def test_the_search_is_a_bisection_that_reads_media_once(scripted, monkeypatch):
    render = create_autospec(ChatTemplate.render, side_effect=ChatTemplate.render)
    prepare = create_autospec(MediaPipeline.prepare, side_effect=MediaPipeline.prepare)
    monkeypatch.setattr(ChatTemplate, "render", render)
    monkeypatch.setattr(MediaPipeline, "prepare", prepare)
    image = {"type": "input_image", "image_url": data_url(picture(0))}
    marks, _ = kept(scripted, [*dialogue(1000), {"role": "user", "content": [image]}])
    assert marks[-1] == "a999" and len(scripted.backend.generations[-1].prompt.items) == 1
    assert prepare.call_count == 1 and render.call_count <= 11


def test_old_pictures_go_when_they_alone_are_too_many(scripted):
    asked = [{"type": "input_image", "image_url": data_url(picture(0))}] * 4
    turn = [{"role": "user", "content": asked}, said("assistant", "a", 0)]
    kept(scripted, turn[:1])
    each = scripted.backend.generations[-1].prompt.length
    kept(scripted, turn * (3 * 4096 // each) + turn[:1])
    assert 3584 - 2 * each < scripted.backend.generations[-1].prompt.length <= 3584
