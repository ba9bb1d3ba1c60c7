"""Sessions over a scripted backend."""

import json
import time
from contextlib import suppress

import numpy as np
import openai
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from dynamo_mm.api.realtime import camera, line
from dynamo_mm.api.realtime import socket as live_socket
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.allowance import Allowance
from tests.api.client import CLOCK, picture, text_part, user
from tests.api.live.talking import encoded, frame, talking
from tests.api.scripted import HANG, scripted_server
from tests.support.sounds import tones
from tests.support.waiting import wait_until


def session_of(server, key="none", **options):
    return talking(openai.OpenAI(base_url=f"{server.client.url}/v1", api_key=key), **options)


def address(server):
    return f"ws{server.client.url.removeprefix('http')}/v1/realtime"


def last_prompt(server):
    return server.backend.tokenizer.decode(server.backend.generations[-1].prompt.token_ids)


def text_of(response):
    return response["output"][0]["content"][0]["text"]


def test_an_answer_has_openais_events_and_the_prompt_of_the_same_chat(scripted):
    scripted.backend.say(" One ", "東京.")
    with session_of(scripted, model="tiny") as talk:
        assert talk.settings["output_modalities"] == ["text"]
        talk.update(type="realtime", instructions="Be brief.")
        talk.add("What?")
        talk.events.clear()
        response = talk.respond(metadata={"a": "b"})
        kinds = [event["type"].removeprefix("response.") for event in talk.events]
        assert list(dict.fromkeys(kinds)) == [
            *("created", "output_item.added", "conversation.item.added", "content_part.added"),
            *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
            *("conversation.item.done", "done"),
        ]
        deltas = "".join(event["delta"] for event in talk.of("response.output_text.delta"))
        assert deltas == text_of(response) == "One 東京."
        assert (response["status"], response["metadata"]) == ("completed", {"a": "b"})
        talk.add("And?")
        usage, prompt = talk.respond(max_output_tokens=2)["usage"], last_prompt(scripted)
        assert talk.events[-1]["response"]["status_details"]["reason"] == "max_output_tokens"
    history = [{"role": "system", "content": "Be brief."}, *user([text_part("What?")])]
    history += [{"role": "assistant", "content": "One 東京."}, *user([text_part("And?")])]
    assert prompt == scripted.prompt_text(history)
    assert (usage["input_tokens"], usage["output_tokens"]) == (
        len(scripted.prompt_for(history).token_ids),
        2,
    )


def test_items_can_be_placed_deleted_and_left_out(scripted):
    with session_of(scripted) as talk:
        first, second = talk.add("Alpha"), talk.add("Beta", frame(picture(1), "auto"))
        talk.add("Zero", previous_item_id="root")
        talk.send("conversation.item.delete", item_id=first)
        talk.send("conversation.item.retrieve", item_id=second)
        assert talk.until("conversation.item.retrieved")["item"]["content"][1] == frame(
            picture(1), "auto"
        )
        aside = talk.respond(conversation="none", input=[{"type": "item_reference", "id": second}])
        assert aside["conversation_id"] is None and "Zero" not in last_prompt(scripted)
        talk.respond()
        assert "Zero\nBeta" in last_prompt(scripted) and "ok" not in last_prompt(scripted).split()


def test_a_call_and_its_result_reach_the_model(scripted_for):
    server, name = scripted_for("thinker"), CLOCK["function"]["name"]
    call = json.dumps({"name": name, "arguments": {"city": "Oslo"}})
    server.backend.say(f"Well.\n<tool_call>\n{call}\n</tool_call>")
    with session_of(server) as talk:
        talk.update(tools=[{"type": "function", **CLOCK["function"]}])
        talk.add("When?")
        said, made = talk.respond()["output"]
        pieces = talk.of("response.function_call_arguments.delta")
        assert json.loads("".join(each["delta"] for each in pieces)) == {"city": "Oslo"}
        assert (said["content"][0]["text"], made["name"]) == ("Well.", name)
        result = {"type": "function_call_output", "call_id": made["call_id"], "output": "Noon"}
        talk.send("conversation.item.create", item=result)
        talk.respond()
        assert last_prompt(server).index("Oslo") < last_prompt(server).index("Noon")


def test_a_cancelled_answer_frees_its_worker_and_keeps_its_words(scripted):
    scripted.backend.say("So", HANG, "never")
    with session_of(scripted) as talk:
        talk.add("Hi")
        talk.send("response.create")
        talk.until("response.output_text.delta")
        assert talk.refused("response.create")["code"] == "conversation_already_has_active_response"
        talk.send("response.cancel")
        response = talk.until("response.done")["response"]
        assert (response["status_details"]["reason"], text_of(response)) == (
            "client_cancelled",
            "So",
        )
        assert scripted.backend.generations[-1].closed.wait(30)
        scripted.backend.say("Half", RequestError("The worker is gone.", 503))
        assert "gone" in talk.respond()["status_details"]["error"]["message"]
        scripted.backend.say("More", HANG)
        talk.send("response.create")
        talk.until("response.output_text.delta")
    assert scripted.backend.generations[-1].closed.wait(30)


def _item(part):
    return {"item": {"type": "message", "role": "user", "content": [part]}}


MISTAKES = [
    ("not supported", "session.rewind", {}),
    ("cannot change", "session.update", {"session": {"model": "other"}}),
    ("beta", "session.update", {"session": {"modalities": ["text"]}}),
    ("no voice", "session.update", {"session": {"output_modalities": ["audio"]}}),
    ("cannot serve", "session.update", {"session": {"audio": {"input": {"transcription": {}}}}}),
    ("audio.input", "session.update", {"session": {"audio": {"input": 3}}}),
    ("base64", "input_audio_buffer.append", {"audio": "@é"}),
    ("100 ms", "input_audio_buffer.commit", {}),
    ("no item", "conversation.item.delete", {"item_id": "absent"}),
    ("no item", "conversation.item.create", _item({"type": "text"}) | {"previous_item_id": "x"}),
    ("data URL", "conversation.item.create", _item({"type": "input_image", "image_url": "/x"})),
    ("image", "conversation.item.create", _item({"type": "input_image", "image_url": "data:,AA"})),
    ("max_output_tokens", "response.create", {"response": {"max_output_tokens": 0}}),
    ("No such response", "response.cancel", {}),
]


def test_a_bad_event_gets_an_error_and_changes_nothing(scripted):
    with session_of(scripted) as talk:
        for cause, kind, fields in MISTAKES:
            talk.socket.send(json.dumps({"type": kind, "event_id": "mine", **fields}))
            error = talk.until("error")["error"]
            assert cause in error["message"] and error["type"] != "server_error", kind
            assert error["event_id"] == "mine"
        for raw in ("{", "[]", "{}", b"\xff", '{"type": 1}'):
            talk.socket.send(raw)
            assert talk.until("error")["error"]["type"] == "invalid_request_error"
        assert talk.update() == talk.settings
        assert "empty" in talk.respond()["status_details"]["error"]["message"]
        talk.add("Hi")
        assert text_of(talk.respond()) == "ok"


def test_a_model_with_an_audio_tower_hears_a_turn_itself(checkpoint):
    with scripted_server(checkpoint("qwen2_audio")) as server, session_of(server) as talk:
        talk.update(audio={"input": {"turn_detection": None, "format": {"type": "audio/pcmu"}}})
        talk.send("input_audio_buffer.append", audio=encoded(tones(0.5).tobytes()))
        talk.send("input_audio_buffer.commit")
        talk.respond()
        [item] = server.backend.generations[-1].prompt.items
        assert sum(tile.rows for tile in item.tiles) == 2 * 25


def dropped(talk, reason):
    return [e["item_id"] for e in talk.of("conversation.item.deleted") if e["reason"] == reason]


def test_frames_are_computed_ahead_unless_they_are_alike_or_overtaken(scripted, monkeypatch):
    still = np.asarray(picture(1).resize((256, 256)), np.int16)
    noisy = (still + np.random.default_rng(0).integers(-9, 10, still.shape)).clip(0, 255)
    marked = still.copy()
    marked[:16, :16] += np.where(marked[:16, :16] < 128, 60, -60)
    still, noisy, marked = (Image.fromarray(x.astype(np.uint8)) for x in (still, noisy, marked))
    monkeypatch.setattr(camera, "_STALE_SECONDS", 600)
    with session_of(scripted) as talk:
        ids = [talk.add(frame(image)) for image in (still, noisy, marked)]
        talk.add(frame(marked, "high"))
        assert dropped(talk, "unchanged") == [ids[1]]
        wait_until(lambda: len(scripted.backend.generations[-1].prompt.items) == 3)
        ahead = scripted.backend.generations[-1].prompt
        talk.add("What?")
        talk.respond()
        asked, end = scripted.backend.generations[-1].prompt, ahead.items[-1].offset
        assert asked.items == ahead.items
        assert (asked.token_ids[:end] == ahead.token_ids[:end]).all()

        monkeypatch.setattr(camera, "_STALE_SECONDS", 0)
        scripted.backend.say(HANG)
        first = talk.add(frame(picture(2)))
        assert scripted.backend.submitted.wait(30)
        ids = [talk.add(frame(picture(seed))) for seed in (3, 4, 5)]
        talk.update()
        assert dropped(talk, "behind") == ids[:2] and first not in ids


@pytest.mark.parametrize("truncation", ["auto", "disabled"])
def test_an_endless_session_keeps_its_instructions_and_drops_turns_in_large_steps(
    scripted, truncation
):
    with session_of(scripted) as talk:
        talk.update(instructions="Be brief.", truncation=truncation)
        talk.add("Be kind.", role="system")
        responses = [talk.add(f"Turn {n}. " + "x" * 300) and talk.respond() for n in range(40)]
    if truncation == "disabled":
        assert responses[-1]["status_details"]["error"]["code"] == "context_length_exceeded"
        assert not dropped(talk, "truncated")
        return
    lengths = np.array([response["usage"]["input_tokens"] for response in responses])
    assert {response["status"] for response in responses} == {"completed"}
    assert 3 <= (np.diff(lengths) < 0).sum() <= 6
    assert all(words in last_prompt(scripted) for words in ("brief", "kind", "Turn 39"))
    assert len(dropped(talk, "truncated")) > 50


def test_a_session_needs_its_key_its_model_and_its_origin(checkpoint):
    with scripted_server(checkpoint("llama"), api_key="s+/cret") as server:
        offer = {"subprotocols": ["realtime", "openai-insecure-api-key.s%2B%2Fcret"]}
        for status, query, options in [
            (401, "", {}),
            (404, "?model=other", offer),
            (400, "?intent=transcription", offer),
            (403, "", offer | {"origin": "http://elsewhere.example"}),
        ]:
            with pytest.raises(InvalidStatus, match=str(status)):
                connect(address(server) + query, proxy=None, **options)
        with connect(address(server), proxy=None, origin=server.client.url, **offer) as socket:
            assert socket.subprotocol == "realtime"


def test_a_session_obeys_its_keys_limits(checkpoint, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text(
        "keys:\n- {key: secret-key-of-a, tenant: a, concurrent_requests: 1, requests_per_minute: 3}"
    )
    with scripted_server(checkpoint("llama"), api_keys=keys) as server:
        with session_of(server, "secret-key-of-a") as talk:
            with pytest.raises(InvalidStatus, match="429"), session_of(server, "secret-key-of-a"):
                pass
            talk.add("Hi")
            responses = [talk.respond() for _ in range(4)]
        assert [each["status"] for each in responses[:2]] == ["completed"] * 2
        assert responses[-1]["status_details"]["error"]["type"] == "rate_limit_error"
        assert server.backend.generations[-1].prompt.salt == '["a", ""]'


def test_sessions_share_a_part_of_the_memory_and_give_it_back(checkpoint):
    with scripted_server(checkpoint("llama"), request_memory_mb=1) as server:
        with session_of(server) as talk, session_of(server) as other:
            talk.add("x" * 200_000)
            large = _item({"type": "input_text", "text": "x" * 100_000})
            assert (
                "--request-memory-mb"
                in other.refused("conversation.item.create", **large)["message"]
            )
        wait_until(lambda: not server.frontend.site.memory.used)


def test_a_tenant_leaves_memory_to_the_others_and_settings_count(checkpoint):
    def of(tenant):
        return session_of(server, extra_headers={"X-Tenant-Id": tenant})

    with (
        scripted_server(checkpoint("llama"), request_memory_mb=1) as server,
        of("a") as talk,
        of("b") as other,
    ):
        item = talk.add("x" * 100_000)
        more = {"instructions": "x" * 100_000}
        assert "--request-memory-mb" in talk.refused("session.update", session=more)["message"]
        other.add("x" * 50_000)
        talk.send("conversation.item.delete", item_id=item)
        wait_until(lambda: server.frontend.site.memory.used < 60_000)


def test_a_long_question_on_the_side_leaves_the_conversation_whole(scripted):
    length = scripted.backend.max_seq_len * 15 // 16
    with session_of(scripted) as talk:
        first, _ = talk.add("Alpha"), talk.add("Beta")
        long = _item({"type": "input_text", "text": "\x01" * length})["item"]
        assert talk.respond(conversation="none", input=[long])["usage"]["input_tokens"] > length
        assert first not in dropped(talk, "truncated")


def test_a_frame_in_the_place_of_another_is_charged_too(checkpoint, tmp_path, monkeypatch):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{key: secret-key-of-a, tenant: a}]")
    spent = []
    monkeypatch.setattr(Allowance, "spend", lambda _, tokens: spent.append(tokens))
    with (
        scripted_server(checkpoint("smolvlm"), api_keys=keys) as server,
        session_of(server, "secret-key-of-a") as talk,
    ):
        item = talk.add(frame(picture(1)))
        wait_until(lambda: len(spent) > 1)
        talk.send("conversation.item.delete", item_id=item)
        talk.add(frame(picture(2)))
        wait_until(lambda: sum(spent) >= 2 * server.backend.generations[0].prompt.length)


def test_a_client_that_vanishes_in_mid_turn_is_let_go(scripted, monkeypatch):
    with session_of(scripted) as talk:
        talk.update(audio={"input": {"turn_detection": None}})
        talk.send("input_audio_buffer.append", audio=encoded(tones(0.5).tobytes()))
        talk.update()
        monkeypatch.setattr(live_socket, "_IDLE_SECONDS", 0)
        assert "No event" in talk.until("error")["error"]["message"]


def test_a_key_among_the_subprotocols_is_never_logged(scripted, caplog):
    with connect(address(scripted), proxy=None, subprotocols=["openai-insecure-api-key.hush"]):
        assert "hush" not in caplog.text


def test_a_client_that_never_reads_is_cut_off_and_harms_no_other(scripted, monkeypatch):
    monkeypatch.setattr(line, "CLIENT_TIMEOUT_SECONDS", 0.5)
    update = json.dumps({"type": "session.update", "session": {"instructions": "x" * 500_000}})
    with connect(address(scripted), proxy=None, max_queue=1, close_timeout=0) as deaf:
        with suppress(ConnectionClosed):
            for event in [update] + ['{"type": "session.update", "session": {}}'] * 200:
                deaf.send(event)
        with session_of(scripted) as talk:
            talk.add("Hi")
            assert text_of(talk.respond()) == "ok"
        wait_until(lambda: not scripted.frontend.site.live_claims)


def test_a_stop_lets_the_answer_finish_and_then_closes(checkpoint):
    with scripted_server(checkpoint("llama")) as server, session_of(server) as talk:
        server.backend.say("So", HANG, " long")
        talk.add("Hi")
        talk.send("response.create")
        talk.until("response.output_text.delta")
        server.frontend.site.draining = True
        time.sleep(0.7)  # longer than its looks at that
        with pytest.raises(InvalidStatus, match="503"), session_of(server):
            pass
        server.loop.call_soon_threadsafe(server.backend.resume.set)
        assert text_of(talk.until("response.done")["response"]) == "So long"
        assert "shutting down" in talk.until("error")["error"]["message"]
        with pytest.raises(ConnectionClosed, match="1012"):
            talk.next()
