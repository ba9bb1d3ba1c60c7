"""`/v1/batches`, over a backend that says what it is told."""

import os
import time
from dataclasses import replace

import openai
import pytest

from dynamo_mm.api.batches import desk, survey
from dynamo_mm.errors import RequestError
from dynamo_mm.router.interface import QueueTimeoutError
from tests.api.batches.jobs import CHAT, answers, begin, chat_body, ended, lines_for, rows
from tests.api.client import Client
from tests.api.scripted import HANG, scripted_server
from tests.support.waiting import wait_until

QUICK, ENDLESS = chat_body(max_tokens=1), chat_body()


@pytest.fixture
def client(scripted, request):
    return scripted.client.openai.with_options(default_headers={"X-Tenant-Id": request.node.name})


def test_answers_and_refusals_go_to_their_files_and_usage_adds_up(scripted, client):
    bodies = [chat_body(f"Question {n}", stream=True) for n in range(200)]
    bodies[3], bodies[7] = chat_body(temperature=-1), chat_body(model="none")
    made = begin(client, bodies, metadata={"a": "b"}, output_expires_after={"seconds": 3600})
    assert (made.status, made.expires_at - made.created_at) == ("validating", 24 * 3600)
    client.files.delete(made.input_file_id)
    batch = ended(client, made)
    assert (batch.status, batch.model, batch.metadata) == ("completed", "tiny", {"a": "b"})
    assert batch.request_counts.to_dict() == {"total": 200, "completed": 198, "failed": 2}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    good, bad = rows(client, batch.output_file_id), rows(client, batch.error_file_id)
    assert [row["custom_id"] for row in good] == [
        f"line-{n}" for n in range(200) if n not in (3, 7)
    ]
    refusals = [
        (r["response"]["status_code"], r["response"]["body"]["error"]["param"]) for r in bad
    ]
    assert refusals == [(400, "temperature"), (404, "model")]
    replies = [openai.types.chat.ChatCompletion(**row["response"]["body"]) for row in good]
    assert {reply.choices[0].message.content for reply in replies} == {"ok"}
    assert batch.usage.input_tokens == sum(reply.usage.prompt_tokens for reply in replies)
    assert batch.usage.output_tokens == sum(reply.usage.completion_tokens for reply in replies)
    assert all(each.prompt.standing.is_batch for each in scripted.backend.generations)
    output = client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    with pytest.raises(openai.ConflictError, match="completed"):
        client.batches.cancel(batch.id)
    stranger = scripted.client.openai
    for action in (stranger.batches.retrieve, stranger.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            action(batch.id)
    with pytest.raises(openai.NotFoundError):
        stranger.files.content(batch.output_file_id)


def test_completions_and_responses_which_are_stored_only_if_they_say_so(client):
    (completion,) = answers(client, begin(client, [{"prompt": "?"}], "/v1/completions"))
    assert completion["choices"][0]["text"].strip() == "ok"
    bodies = [{"input": "?", "background": True}, {"input": "?", "store": True}]
    plain, stored = answers(client, begin(client, bodies, "/v1/responses"))
    assert client.responses.retrieve(stored["id"]).output_text == "ok"
    assert plain["output"][0]["content"][0]["text"] == "ok"
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(plain["id"])


def test_lines_with_one_prefix_run_together_from_a_file_as_people_save_it(scripted, client):
    bodies = [chat_body(rules * 99 + str(n)) for n in range(3) for rules in ("é ", "b ")]
    saved = b"\xef\xbb\xbf" + lines_for(bodies).replace(b"\n", b"\r\n\r\n").rstrip()
    assert len(answers(client, begin(client, saved.replace(b"\\u00e9", "é".encode())))) == 6
    texts = [
        scripted.backend.tokenizer.decode(g.prompt.token_ids) for g in scripted.backend.generations
    ]
    assert ["é é" in text for text in texts] == [True] * 3 + [False] * 3


GOOD = lines_for([QUICK])


@pytest.mark.parametrize(
    ("content", "faults"),
    [
        (b" \n", [("empty_file", None)]),
        (GOOD + b"{\n" + GOOD, [("invalid_json_line", 2), ("duplicate_custom_id", 3)]),
        (lines_for([{"prompt": "?"}], "/v1/completions"), [("invalid_url", 1)]),
        (b"\xff\n" * 101, [("invalid_json_line", n) for n in range(1, 101)]),
        (b"[" * 100_000, [("invalid_json_line", 1)]),
        (GOOD + b"x" * 2**21, [("limit_exceeded", 2)]),
        (lines_for([QUICK] * 151), [("limit_exceeded", 151)]),
    ],
    ids=range(7),
)
def test_a_faulty_file_fails_with_nothing_run(scripted, client, monkeypatch, content, faults):
    monkeypatch.setattr(survey, "LONGEST_LINE_MB", 1)
    monkeypatch.setattr(survey, "MOST_LINES", 150)
    batch = ended(client, begin(client, content))
    assert [(fault.code, fault.line) for fault in batch.errors.data] == faults
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    assert not scripted.backend.generations


def test_a_batch_that_cannot_be_made_is_refused_by_its_field(client):
    ids = [client.files.create(file=GOOD, purpose=each).id for each in ("batch", "vision")]
    good = {"input_file_id": ids[0], "endpoint": CHAT, "completion_window": "24h"}
    for name, value in [
        ("input_file_id", ids[1]),
        ("input_file_id", "file-\u00e9"),
        ("endpoint", "/v1/moderations"),
        ("completion_window", "soon"),
        ("metadata", {str(n): "" for n in range(17)}),
    ]:
        with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as refusal:
            client.batches.create(**good | {name: value})
        assert refusal.value.param == name
    with pytest.raises(openai.BadRequestError, match="cannot serve"):
        client.batches.create(**good | {"endpoint": "/v1/embeddings"})
    made = [client.batches.create(**good) for _ in range(6)]
    assert [batch.id for batch in client.batches.list(limit=4)] == [b.id for b in made[::-1]]
    assert {ended(client, batch).status for batch in made} == {"completed"}


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_is_cut_short_keeps_its_answers_and_names_the_rest(scripted, client, ending):
    scripted.backend.say("o", HANG, "k")
    window = "24h" if ending == "cancelled" else "5s"
    made = begin(client, [QUICK, ENDLESS, QUICK, ENDLESS], completion_window=window)
    if ending == "cancelled":
        wait_until(lambda: client.batches.retrieve(made.id).request_counts.completed == 2)
        assert client.batches.cancel(made.id).status == "cancelling"
    batch = ended(client, made)
    assert batch.status == ending and getattr(batch, f"{ending}_at")
    assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == ["line-0", "line-2"]
    left = rows(client, batch.error_file_id)
    assert [(row["custom_id"], row["response"], row["error"]["code"]) for row in left] == [
        (name, None, f"batch_{ending}") for name in ("line-1", "line-3")
    ]
    wait_until(lambda: all(each.closed.is_set() for each in scripted.backend.generations))


@pytest.mark.parametrize(
    ("kind", "status"), [(RequestError, 429), (QueueTimeoutError, 503), (RequestError, 503)]
)
def test_lines_wait_for_a_server_that_is_full_or_has_no_workers(scripted, client, kind, status):
    def refuse(*asked, **more):
        tries.append(asked)
        scripted.backend.ready = is_full
        raise kind("Not now.", status)

    tries, is_full = [], (kind, status) != (RequestError, 503)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scripted.backend, "submit", refuse)
        made = begin(client, [QUICK] * 3)
        wait_until(lambda: len(tries) >= (12 if is_full else 3))
    scripted.backend.ready = True
    assert len(answers(client, made)) == 3


def test_the_next_server_runs_only_what_had_no_answer(checkpoint, own_desks, tmp_path):
    desks = own_desks(tmp_path / "state")
    with scripted_server(checkpoint("llama"), desks=desks) as server:
        server.backend.say("o", HANG)
        client = server.client.openai
        made = begin(client, [QUICK, ENDLESS] * 10)
        wait_until(lambda: client.batches.retrieve(made.id).request_counts.completed == 10)
    desks.store.__exit__()
    desks = own_desks(tmp_path / "state")
    with scripted_server(checkpoint("llama"), desks=desks) as server:
        replies = answers(server.client.openai, made)
        assert [each["choices"][0]["message"]["content"] for each in replies] == ["o", "ok"] * 10
        assert len(server.backend.generations) == 10
        left = (
            "SELECT count(*) FROM (SELECT id FROM batch_results UNION SELECT id FROM batch_lines)"
        )
        wait_until(lambda: not desks.store.run_now(lambda db: db.value(left)))


@pytest.mark.parametrize("named", [{}, {"model": "tiny"}], ids=str)
def test_a_batch_waits_for_its_model_while_another_is_served(checkpoint, named):
    with scripted_server(checkpoint("llama")) as server:
        client, (service,) = server.client.openai, server.frontend.site.catalog.serving
        server.backend.say("o", HANG, RequestError("The model has stopped.", 503))
        made = begin(client, [QUICK | named, ENDLESS | named])
        wait_until(lambda: client.batches.retrieve(made.id).request_counts.completed)
        own = service.config
        service.config = replace(own, served_model_name="other")
        server.loop.call_soon_threadsafe(server.backend.resume.set)
        wait_until(server.backend.generations[-1].closed.is_set)
        server.backend.say("ok")
        assert len(answers(client, begin(client, [QUICK]))) == 1
        time.sleep(2)  # in which it looks for its model twice
        assert client.batches.retrieve(made.id).status == "in_progress"
        service.config = own
        assert len(answers(client, made)) == 2


def test_results_that_fill_a_tenants_share_end_its_batch_and_leave_room(checkpoint):
    settings = {"state_size_gb": 6 / 1024, "response_store_mb": 0}
    with scripted_server(checkpoint("llama"), **settings) as server:
        greedy, other = (
            server.client.openai.with_options(default_headers={"X-Tenant-Id": name})
            for name in "ab"
        )
        greedy.files.create(file=os.urandom(2 * 2**20), purpose="vision")
        with pytest.raises(openai.APIStatusError, match="its share"):
            greedy.files.create(file=os.urandom(2**20), purpose="vision")
        batch = ended(greedy, begin(greedy, [chat_body(n=32)] * 1000))
        assert (batch.status, batch.errors.data[0].code) == ("failed", "insufficient_storage")
        assert 0 < len(rows(greedy, batch.output_file_id)) == batch.request_counts.completed < 1000
        wait_until(lambda: not server.frontend.desks.batches._unfinished)
        assert len(answers(other, begin(other, [QUICK]))) == 1


def test_a_line_that_two_frontends_answer_counts_once(checkpoint, own_desks, monkeypatch):
    desks = own_desks()
    record = desks.batches.record

    async def twice(loan, results):
        await record(loan._replace(token="earlier"), results[1:])
        return await record(loan, results)

    monkeypatch.setattr(desks.batches, "record", twice)
    with scripted_server(checkpoint("llama"), desks=desks) as server:
        client = server.client.openai
        assert len(answers(client, made := begin(client, [QUICK] * 100))) == 100
        assert ended(client, made).usage.output_tokens == 100


def test_a_batch_whose_frontends_keep_dying_is_given_up(checkpoint, own_desks, monkeypatch):
    desks = own_desks()
    borrow = desks.batches.borrow

    async def die():
        await borrow()

    monkeypatch.setattr(desks.batches, "borrow", die)
    monkeypatch.setattr(desk, "LOAN_SECONDS", 0.05)
    with scripted_server(checkpoint("llama"), desks=desks) as server:
        client = server.client.openai
        batch = ended(client, begin(client, [QUICK]))
        assert (batch.status, batch.errors.data[0].code) == ("failed", "frontend_lost")
        assert [row["error"]["code"] for row in rows(client, batch.error_file_id)] == [
            "batch_failed"
        ]


def test_a_batch_waits_for_its_keys_rate_and_leaves_half_of_it(checkpoint, tmp_path):
    (file := tmp_path / "keys.yaml").write_text(
        "keys: [{key: k, tenant: a, requests_per_minute: 12}]"
    )
    with (
        scripted_server(checkpoint("llama"), api_keys=file) as server,
        Client(server.client.url, "k") as maker,
    ):
        made = begin(maker.openai, [QUICK] * 99)
        wait_until(lambda: maker.openai.batches.retrieve(made.id).request_counts.completed >= 5)
        assert [maker.text() for _ in range(4)] == ["ok"] * 4
        batch = maker.openai.batches.retrieve(made.id)
        assert (batch.status, batch.request_counts.failed) == ("in_progress", 0)


def test_a_batch_leaves_its_key_room_and_stops_when_the_key_is_removed(checkpoint, tmp_path):
    file, other = tmp_path / "keys.yaml", "{key: sk-other, tenant: a}"
    file.write_text(f"keys: [{{key: sk-few, tenant: a, concurrent_requests: 4}}, {other}]")
    with (
        scripted_server(checkpoint("llama"), api_keys=file) as server,
        Client(server.client.url, "sk-few") as maker,
        Client(server.client.url, "sk-other") as colleague,
    ):
        server.backend.say("o", HANG)
        made = begin(maker.openai, [QUICK] * 10 + [ENDLESS] * 10)
        wait_until(lambda: maker.openai.batches.retrieve(made.id).request_counts.completed == 10)
        wait_until(lambda: len(server.backend.generations) >= 12)
        assert maker.text(max_tokens=1) == "o"
        assert len(server.backend.generations) == 13
        file.write_text(f"keys: [{other}]")
        batch = ended(colleague.openai, made)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "invalid_api_key")
        assert len(rows(colleague.openai, batch.output_file_id)) == 10
