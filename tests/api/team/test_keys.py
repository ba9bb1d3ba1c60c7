"""A file of keys: who may do what, and how much."""

import hashlib
import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import openai
import pytest

from dynamo_mm.api.desks import Desks
from dynamo_mm.api.http import keys
from dynamo_mm.api.responses import journal
from dynamo_mm.cli.main import main
from dynamo_mm.config.api_keys import ApiKey, digest_of, read_api_keys
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.serving import allowance
from dynamo_mm.state.store import Store
from tests.api.client import Client, image_part, picture, text_part, user
from tests.api.scripted import HANG, scripted_server
from tests.support.waiting import wait_until

KEYS = f"""
keys:
  - {{key: sk-admin, tenant: ops, admin: true}}
  - {{key: sk-red, tenant: red, weight: 3}}
  - {{sha256: {hashlib.sha256(b"sk-blue").hexdigest()}, tenant: blue}}
  - {{key: sk-few, tenant: few, requests_per_minute: 2}}
  - {{key: sk-terse, tenant: terse, tokens_per_minute: 30}}
  - {{key: sk-one, tenant: one, concurrent_requests: 1}}
  - {{key: sk-other, tenant: other, models: [another]}}
"""


@pytest.fixture
def team(checkpoint, tmp_path, monkeypatch):
    """It has `.of(name)` for a key's client, and `.file`."""

    async def administer(*order):
        server.orders.append(order)

    monkeypatch.setattr(keys, "_CHECK_SECONDS", 0)
    (file := tmp_path / "keys.yaml").write_text(KEYS)
    with ExitStack() as stack:
        server = stack.enter_context(
            scripted_server(checkpoint("smolvlm"), administer, api_keys=file)
        )
        server.file, server.orders = file, []
        server.of = lambda name: stack.enter_context(Client(server.client.url, f"sk-{name}"))
        yield server


def test_the_key_decides_the_tenant_and_its_caches(team):
    def prompt(name, **options):
        team.of(name).chat(user([image_part(picture(0)), text_part("?")]), **options)
        return team.backend.generations[-1].prompt

    red, blue = prompt("red", priority=2), prompt("blue", headers={"X-Tenant-Id": "red"})
    assert (red.standing.tenant, red.standing.weight, red.standing.priority) == ("red", 3, 2)
    assert blue.standing.tenant == "blue"
    prompts = [red, blue, prompt("blue", cache_salt=red.salt), prompt("blue", cache_salt="red")]
    assert len({each.salt for each in prompts}) == 4
    assert len({each.items[0].tiles[0].key for each in prompts}) == 4
    assert prompt("red").salt == red.salt
    with pytest.raises(openai.AuthenticationError):
        team.of("unknown").chat()


def test_uuids_and_responses_are_a_tenants_own(team):
    red, blue = team.of("red"), team.of("blue")
    red.chat(user([image_part(picture(0)) | {"uuid": "photo"}]))
    again = user([{"type": "image_url", "uuid": "photo"}])
    assert red.text(again) == "ok"
    with pytest.raises(openai.BadRequestError, match="uuid"):
        blue.chat(again, headers={"X-Tenant-Id": "red"})
    for background in (False, True):
        made = red.openai.responses.create(model="", input="?", background=background)
        for call in ("retrieve", "cancel", "delete"):
            with pytest.raises(openai.NotFoundError):
                getattr(blue.openai.responses, call)(made.id)
        assert red.openai.responses.retrieve(made.id).id == made.id


@pytest.mark.parametrize(
    ("name", "unit", "allowed"), [("few", "requests", 2), ("terse", "tokens", 1)]
)
def test_past_a_limit_the_wait_that_is_named_is_the_true_one(
    team, monkeypatch, name, unit, allowed
):
    class Clock:
        now = time.monotonic()
        monotonic = classmethod(lambda clock: clock.now)

    monkeypatch.setattr(allowance, "time", Clock)
    client, question = team.of(name), "A question of more than thirty tokens."
    for _ in range(allowed):
        client.chat(question)
    with pytest.raises(openai.RateLimitError, match=f"{unit} per minute") as caught:
        client.chat(question, stream=True)
    headers = caught.value.response.headers
    assert headers[f"x-ratelimit-remaining-{unit}"] == "0"
    assert headers[f"x-ratelimit-limit-{unit}"] and headers[f"x-ratelimit-reset-{unit}"]
    assert team.of("red").text() == "ok"
    Clock.now += int(headers["Retry-After"]) - 1
    with pytest.raises(openai.RateLimitError):
        client.chat(question)
    Clock.now += 1
    assert client.text(question) == "ok"


def test_a_background_response_counts_as_running_until_it_ends(team):
    team.backend.say("a", HANG)
    responses = team.of("one").openai.responses
    first = responses.create(model="", input="?", background=True)
    with pytest.raises(openai.RateLimitError, match="1 requests at once"):
        responses.create(model="", input="?")
    responses.cancel(first.id)
    assert team.backend.generations[0].closed.wait(10)
    team.backend.say("ok")
    assert responses.create(model="", input="?").output_text == "ok"


def test_a_key_sees_only_its_models_and_only_an_admin_changes_them(team):
    other = team.of("other")
    assert not other.openai.models.list().data
    for name, start in {"tiny": "The model 'tiny' does not exist", "": "There is no model"}.items():
        with pytest.raises(openai.NotFoundError, match=f"{start} for this key, which may use"):
            other.openai.chat.completions.create(model=name, messages=user("?"))
    changes = [
        ("POST", "/scale", {"aggregated": 2}),
        ("PUT", "/models/new", {"model": "some/model"}),
        ("DELETE", "/models/new", None),
        ("POST", "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "a"}),
        ("POST", "/v1/unload_lora_adapter", {"lora_name": "a"}),
    ]
    for key, status in (("sk-red", 403), ("sk-admin", 200)):
        for method, path, body in changes:
            assert team.client.raw(path, body, {"X-Api-Key": key}, method).status == status
        assert len(team.orders) == (status == 200) * len(changes)


def test_an_edit_takes_effect_and_a_bad_one_is_logged_without_its_keys(team, caplog):
    caplog.set_level(logging.INFO)
    team.file.write_text(KEYS.replace("sk-red", "sk-new"))
    assert team.of("new").text() == "ok"
    with pytest.raises(openai.AuthenticationError):
        team.of("red").chat()
    for text in ("", "keys: [{key: sk-half", "keys:\n  - sk-half: red", "keys: [{key: sk-half}]"):
        caplog.clear()
        team.file.write_text(text)
        assert team.of("new").text() == "ok"
        assert "The earlier keys stay in use" in caplog.text and "sk-" not in caplog.text
    assert 'tenant="red"' in caplog.text
    admin = team.of("admin")
    assert admin.metric("dynamo_frontend_tenant_requests_total", tenant="red") == 5
    assert admin.metric("dynamo_frontend_tenant_tokens_total", tenant="red") > 5
    assert b"sk-" not in admin.scrape()


def test_metrics_name_only_the_tenants_that_their_reader_may_know(team):
    for name in ("red", "blue", "blue"):
        team.of(name).chat()
    for reader, named in [
        (team.client, {"(other)": 3}),
        (team.of("unknown"), {"(other)": 3}),
        (team.of("red"), {"red": 1, "(other)": 2}),
        (team.of("admin"), {"red": 1, "blue": 2}),
    ]:
        assert set(re.findall(r'tenant="(.*?)"', reader.scrape().decode())) == named.keys()
        for tenant, count in named.items():
            assert reader.metric("dynamo_frontend_tenant_requests_total", tenant=tenant) == count


def test_a_keys_limit_is_no_overload(team):
    for _ in range(3):
        team.client.raw("/v1/responses", {"input": "?"}, {"X-Api-Key": "sk-few"})
    assert team.client.metric("dynamo_frontend_requests_total", error_type="rate_limit") == 1
    assert team.client.metric("dynamo_frontend_model_rejection_total") == 0
    team.backend.refusal = RequestError("The queue is full.", 429)
    with pytest.raises(openai.RateLimitError):
        team.of("red").chat()
    assert team.client.metric("dynamo_frontend_model_rejection_total") == 1


def test_a_response_that_is_taken_over_is_charged_to_its_key_once(
    checkpoint, tmp_path, monkeypatch, own_desks
):
    monkeypatch.setattr(journal, "LEASE_SECONDS", 3600)
    monkeypatch.setattr(allowance, "time", SimpleNamespace(monotonic=lambda: 0))
    limits = "tokens_per_minute: 1000, concurrent_requests: 1"
    (file := tmp_path / "keys.yaml").write_text(f"keys: [{{key: k, tenant: t, {limits}}}]")
    shared = (desks := own_desks()).responses
    start = partial(scripted_server, checkpoint("llama"), desks=desks, api_keys=file)
    with start() as first, Client(first.client.url, "k") as client:
        first.backend.say("one", HANG)
        made = client.openai.responses.create(model="", input="?", background=True)
        with client.openai.responses.retrieve(made.id, stream=True) as events:
            next(event for event in events if getattr(event, "delta", "").endswith("e"))
    with start() as second, Client(second.client.url, "k") as client:
        second.backend.say(HANG, "two")
        shared.running[made.id].renewed -= 3600
        assert second.backend.submitted.wait(30)
        with pytest.raises(openai.RateLimitError, match="1 requests at once"):
            client.chat()
        second.loop.call_soon_threadsafe(second.backend.resume.set)
        wait_until(lambda: made.id not in shared.running)
        reply = client.openai.responses.with_raw_response.retrieve(made.id)
        assert reply.parse().output_text == "onetwo"
        assert reply.headers["x-ratelimit-remaining-tokens"] == str(
            1000 - reply.parse().usage.total_tokens
        )


def test_a_limit_holds_over_frontends_and_restarts_and_without_the_supervisor(
    checkpoint, tmp_path, own_desks
):
    (file := tmp_path / "keys.yaml").write_text(KEYS.replace("minute: 2", "minute: 3"))
    config = FrontendConfig("tiny")

    async def absent(*_):
        raise RequestError("The supervisor did not answer.", 503)

    def statuses(key, turns, **more):
        body, headers = {"messages": user("?" * 300), **more}, {"X-Api-Key": f"sk-{key}"}
        with ThreadPoolExecutor(len(turns)) as pool:
            ask = lambda turn: both[turn].client.raw("/v1/chat/completions", body, headers).status  # noqa: E731
            return sorted(pool.map(ask, turns))

    (desks := own_desks()).obey = absent
    start = partial(scripted_server, checkpoint("llama"), desks=desks, api_keys=file)
    with start() as first, start() as second, Client(first.client.url, "sk-one") as one:
        both = first, second
        with Store(tmp_path / "state", config) as store:
            desks.obey = Desks(config, store).obey
            assert statuses("few", [0, 1] * 4) == [200] * 3 + [429] * 5
            assert statuses("terse", [0]) + statuses("terse", [1]) == [200, 429]
            first.backend.say("a", HANG)
            with one.openai.chat.completions.create(model="", messages=user("?"), stream=True):
                assert statuses("one", [1]) == [429]
            wait_until(lambda: statuses("one", [1]) == [200])
            first.backend.say("ok")
            desks.obey = absent
        with Store(tmp_path / "state", config) as store:
            desks.obey = Desks(config, store).obey
            assert statuses("terse", [1]) == [429]
            desks.obey = absent
        assert statuses("one", [0]) + statuses("terse", [0]) == [200, 429]


@pytest.mark.parametrize(
    "earlier",
    [
        None,
        "# Ours\n",
        "keys:\n- {key: a, tenant: t}  # ours",
        "\ufeffkeys:\r\n    - key: a\r\n      tenant: t\r\n",
    ],
)
def test_a_command_makes_a_key_and_lists_its_hash(tmp_path, monkeypatch, capsys, earlier):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "keys.yaml"
    if earlier:
        file.write_bytes(earlier.encode())
    assert main(["key", "no: #é", "--admin"]) == main(["key", "007"]) == main(["key"]) == 0
    admin, plain, unlisted = capsys.readouterr().out.split()
    listed = read_api_keys(file)
    assert listed.pop(digest_of(admin)) == ApiKey("no: #é", admin=True)
    assert listed.pop(digest_of(plain)) == ApiKey("007")
    assert list(listed) == [digest_of("a")] * ("key" in (earlier or "")) and len(unlisted) > 40
    assert file.read_bytes().startswith((earlier or "").encode()) and admin not in file.read_text()
    assert earlier or file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("earlier", ["keys: [{key: a, tenant: t}]", "host: 0.0.0.0"])
def test_a_file_that_the_command_cannot_add_to_stays_as_it_is(tmp_path, capsys, earlier):
    (file := tmp_path / "keys.yaml").write_text(earlier)
    assert main(["key", "t", "--api-keys", str(file)]) == 1
    assert file.read_text() == earlier and not capsys.readouterr().out


def test_a_file_is_read_as_editors_save_it(tmp_path):
    file = tmp_path / "keys.yaml"
    file.write_text("keys:\r\n- key: 007\r\n  tenant: no\r\n  models: a\r\n", "utf-8-sig")
    key = read_api_keys(file)[digest_of("007")]
    assert (key.tenant, key.models) == ("no", ("a",))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{key: a, tenant: t}, {key: a, tenant: u}", "listed twice"),
        ("{key: a, tenant: t, weight: 0}", "weight"),
        ("{key: a, tenant: t, models: }", "no value"),
        ("{key: a, tenant: t, request_per_minute: 1}", "only the fields"),
        ("{sha256: abc, tenant: t}", "64 hexadecimal"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, entry, cause):
    (file := tmp_path / "keys.yaml").write_text(f"keys: [{entry}]")
    with pytest.raises(StartupError, match=cause):
        read_api_keys(file)


def test_a_wrong_key_is_logged_and_counted(team, caplog):
    with caplog.at_level(logging.INFO):
        assert team.of("unknown").raw("/v1/responses?key=sk-unknown", {}).status == 401
    (line,) = (each.message for each in caplog.records if each.name == "dynamo_mm.requests")
    assert "status=401" in line and "127.0.0.1 for /v1/responses" in line
    assert "sk-unknown" not in line
    metrics = team.client.raw("/metrics").body.decode()
    assert re.search(r'requests_total{.*error_type="authentication".*} 1', metrics)
