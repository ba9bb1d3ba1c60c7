"""What `/v1/responses` remembers."""

import asyncio
import json
import random
import re

import openai
import pytest

from dynamo_mm.api.responses.shelf import Record
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.serving.output.markup import HERMES_CALLS
from tests.api.client import data_url, picture, user
from tests.api.scripted import scripted_server
from tests.api.test_responses import ARGUMENTS, TOOL, respond
from tests.support.waiting import wait_until

PICTURE = user([{"type": "input_image", "image_url": data_url(picture(0))}])


def last_prompt(server):
    return server.backend.generations[-1].prompt.token_ids.tolist()


@pytest.mark.parametrize("stream", [False, True])
def test_a_chain_is_the_whole_conversation_without_its_old_instructions(scripted, stream):
    first = respond(scripted, stream, input=PICTURE, instructions="Old.")
    second = respond(scripted, stream, input="And?", previous_response_id=first.id)
    scripted.client.openai.responses.delete(first.id)
    third = respond(scripted, stream, input="So?", previous_response_id=second.id)
    chained = last_prompt(scripted)
    whole = [*PICTURE, *first.output, *user("And?"), *second.output, *user("So?")]
    respond(scripted, stream, input=whole)
    assert chained == last_prompt(scripted)
    assert third.previous_response_id == second.id


def test_references_stand_for_reasoning_text_and_calls(scripted_for):
    server = scripted_for("thinker")
    server.backend.say("<think>Hm</think>Wait." + HERMES_CALLS.write(("weather", ARGUMENTS)))
    output = respond(server, True, input="?", tools=[TOOL]).output
    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "mild"}
    prompts = []
    for items in (
        output,
        [{"id": i.id} for i in output],
        [{"type": "item_reference", "id": i.id} for i in output],
    ):
        respond(server, False, input=[*user("?"), *items, result], tools=[TOOL])
        prompts.append(last_prompt(server))
    assert prompts[0] == prompts[1] == prompts[2]


def test_a_response_is_its_tenants_until_it_is_deleted(scripted):
    responses, mine = scripted.client.openai.responses, {"extra_headers": {"X-Tenant-Id": "a"}}
    made = responses.create(model="tiny", input="?", **mine)
    assert responses.retrieve(made.id, **mine) == made

    def assert_unknown(**tenant):
        for call in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                call(made.id, **tenant)
        with pytest.raises(openai.NotFoundError):
            responses.create(model="tiny", input=[{"id": made.output[0].id}], **tenant)
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(model="tiny", input="?", previous_response_id=made.id, **tenant)
        assert caught.value.code == "previous_response_not_found"

    assert_unknown(extra_headers={"X-Tenant-Id": "b"})
    responses.delete(made.id, **mine)
    assert_unknown(**mine)


def test_what_is_not_stored_says_so(checkpoint):
    with scripted_server(checkpoint("llama"), response_store_mb=0.005) as server:
        for options in ({"input": "?", "store": False}, {"input": "x" * 3000}):
            reply = server.client.raw("/v1/responses", options).json()
            assert reply["store"] is False
            assert server.client.raw(f"/v1/responses/{reply['id']}").status == 404
        with pytest.raises(openai.BadRequestError, match="response-store-mb"):
            respond(server, False, input="x" * 3000, store=True)


def held_bytes(desks):
    return desks.store.run_now(lambda db: db.value("SELECT total(bytes) FROM shares"))


def test_a_response_expires(checkpoint, own_desks):
    desks = own_desks(response_store_seconds=0.05)
    with scripted_server(checkpoint("llama"), desks=desks) as server:
        made = respond(server, False, input="?")
        wait_until(lambda: server.client.raw(f"/v1/responses/{made.id}").status == 404)
        wait_until(lambda: held_bytes(desks) == 0)


def test_responses_stay_in_bounds_and_a_flood_spares_other_tenants(own_desks):
    desks = own_desks(response_store_mb=0.2)

    async def check():
        draw, journal, items_of = random.Random(0), desks.responses, {}
        items = [bytes([number]) * 5000 for number in range(100)]
        await journal.put(Standing("quiet"), Record("kept", b"{}", items[:1], {}))
        for key in map(str, range(200)):
            items_of[key] = [*draw.choices(items, k=8), b"same"]
            record = Record(key, b"{}", items_of[key][:-1], {f"o{key}": b"same"})
            await journal.put(Standing("loud"), record)
            held = await journal.answer("items", "loud", list(items_of))
            assert held == {name: items_of[name] for name in held}
            distinct = sum(map(len, {item for found in held.values() for item in found}))
            assert key in held and distinct < held_bytes(desks) <= 0.2 * 2**20
            if draw.random() < 0.3:
                await journal.answer("delete", "loud", [draw.choice(list(held))])
        await journal.answer("delete", "loud", list(items_of))
        assert await journal.answer("delete", "quiet", ["kept"]) and held_bytes(desks) == 0

    asyncio.run(check())


@pytest.mark.parametrize("status", [503, 507])
def test_a_response_that_cannot_be_stored_never_says_that_it_is(checkpoint, own_desks, status):
    async def refuse(*_):
        raise RequestError("There is no room.", status)

    (desks := own_desks()).obey = refuse
    with scripted_server(checkpoint("llama"), desks=desks) as server:
        for store in (None, True):
            whole = server.client.raw("/v1/responses", {"input": "?", "store": store})
            text = server.client.raw(
                "/v1/responses", {"input": "?", "store": store, "stream": True}
            )
            events = [json.loads(e) for e in re.findall(rb"\ndata: (.*)", text.body)]
            assert [event["sequence_number"] for event in events] == list(range(len(events)))
            endings = [(e["type"], e["response"]["store"]) for e in events[2:] if "response" in e]
            if status == 503 and not store:
                assert (whole.json()["store"], endings) == (False, [("response.completed", False)])
            else:
                assert (whole.status, [kind for kind, _ in endings]) == (
                    status,
                    ["response.failed"],
                )
        assert server.client.raw("/v1/responses", {"input": "?", "store": False}).status == 200
