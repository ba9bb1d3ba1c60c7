"""Several models, adapters and frontends, changed and harmed while they serve."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import yaml

from tests.control.team.chaos import CASES, LASTING, QUICK_FAULTS, Chaos, chat, follow
from tests.control.team.stage import ADMIN, ENGINE, team_server
from tests.support.asking import ask, question
from tests.support.server import PROGRAM, START_SECONDS
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def stage(checkpoint, tmp_path_factory):
    models = checkpoint("qwen2_5_vl"), checkpoint("llama")
    with team_server(*models, tmp_path_factory.mktemp("team")) as stage:
        yield stage


@pytest.fixture(scope="module")
def chaos(stage):
    return Chaos(stage)


def command(stage, *words):
    words = [PROGRAM, *map(str, words), "--url", stage.urls[0], "--api-key", ADMIN]
    return subprocess.run(words, capture_output=True, text=True, timeout=240)


def names(stage, frontend=0):
    return {card.id: card.parent for card in stage.clients["red", frontend].models.list()}


def test_each_model_has_its_own_workers_and_figures(stage):
    assert names(stage) == {"vision": None, "tuned": "vision", "text": None}
    table, settings = command(stage, "status").stdout.split("\n\n", 1)
    assert [table.count(name) for name in ("vision", "text")] == [3, 1]
    assert settings.count("  max-num-tokens: 64\n") == 2 and "keys" not in settings
    assert stage.admin.raw("/workers", headers={"X-Api-Key": "red"}).json()["settings"] == {}
    assert stage.order("POST", "/scale", {"model": "text", "workers": 1}).status == 200
    ask(stage.clients["red", 1], question("Hi"), model="text")
    count = stage.admin.metric
    assert [count("dynamo_frontend_requests_total", model=m) for m in ("vision", "text")] == [0, 1]
    assert "Say which model" in command(stage, "scale", "--workers", 2).stderr
    assert command(stage, "scale", "--model", "text", "--workers", 1).returncode == 0


def test_an_adapter_is_loaded_and_unloaded_on_every_frontend(stage):
    body = {"lora_name": "late", "lora_path": "spare"}
    assert stage.order("POST", "/v1/load_lora_adapter", body).status == 200
    answers = [
        ask(stage.clients["red", frontend], question("Hi"), model=model).tokens
        for model, frontend in [("late", 0), ("late", 1), ("tuned", 0), ("vision", 0)]
    ]
    assert answers[0] == answers[1] and answers[0] not in answers[2:]
    for mistake, status in [({}, 400), ({"lora_name": "text"}, 400), ({"lora_path": ".."}, 403)]:
        assert stage.order("POST", "/v1/load_lora_adapter", body | mistake).status == status
    assert stage.order("POST", "/v1/unload_lora_adapter", {"lora_name": "late"}).status == 200
    assert "late" not in names(stage, 0) | names(stage, 1)


def test_a_model_is_added_replaced_under_a_stream_and_removed(stage, checkpoint):
    client, flags = stage.clients["red", 0], ["--served-model-name", "new", "--threads", 1]
    patient = ["--worker-silence-timeout", 3000]
    assert command(stage, "deploy", checkpoint("qwen2"), *flags, *patient).returncode == 0
    first = ask(client, question("Hi"), 2000, model="new")
    (old,) = stage.workers("new")
    worker, replacing = psutil.Process(old["pid"]), []

    def replace():
        worker.suspend()
        replacing.append(pool.submit(command, stage, "deploy", checkpoint("qwen3"), *flags))
        wait_until(lambda: stage.server.output.count("now serves as 'new'") == 2)
        worker.resume()

    with ThreadPoolExecutor(1) as pool:
        ask(client, question("Hi"), 2000, model="new", midway=replace).assert_same(first)
    assert replacing[0].result().returncode == 0
    assert ask(client, question("Hi"), model="new").tokens != first.tokens[:8]
    assert len(stage.workers("new")) == 1
    assert command(stage, "remove", "new").returncode == 0
    with pytest.raises(openai.NotFoundError):
        ask(client, question("Hi"), model="new")
    assert not stage.workers("new")


def test_edits_of_the_servers_files_are_applied_or_explained(stage):
    file, keys = stage.folder / "server.yaml", stage.folder / "keys.yaml"
    first, pids = yaml.safe_load(file.read_text()), [row["pid"] for row in stage.workers()]

    def edit(settings, outcome):
        before = stage.server.output.count(outcome)
        file.write_text(yaml.safe_dump(settings))
        wait_until(lambda: stage.server.output.count(outcome) > before, START_SECONDS)

    added = first["models"][1] | {"served-model-name": "added", "max-seq-len": 99}
    edit(first | {"port": 1, "models": [*first["models"], added]}, "file is applied")
    assert "need a restart: port\n" in stage.server.output
    assert stage.clients["red", 0].models.retrieve("added").max_model_len == 99
    edit(first | {"models": [added | {"model": "/no/such/folder"}]}, "not applied")
    edit({}, "it names no model")
    assert names(stage).keys() == {"vision", "tuned", "text", "added"}
    edit(first, "file is applied")
    assert [row["pid"] for row in stage.workers()] == pids

    keys.write_text(keys.read_text() + "- {key: slip, tenant: slip, models: [visoin]}\n")
    wait_until(lambda: names(stage) and "'visoin', which is not served" in stage.server.output)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv-cache-memory-bytes": "9000G"}, "GiB"),
        ({"model": "/no/such/folder"}, "/no/such/folder"),
        ({"port": 1}, "whole server"),
        ({"model-aliases": "tuned"}, "both be named"),
    ],
)
def test_a_replacement_that_cannot_start_changes_nothing(stage, chaos, settings, cause):
    before = [row["pid"] for row in stage.workers()]
    reply = stage.order("PUT", "/models/text", {"model": str(stage.text)} | ENGINE | settings)
    assert reply.status in (400, 409) and cause in reply.json()["error"]["message"]
    assert [row["pid"] for row in stage.workers()] == before
    assert chat(stage.clients["red", 0], CASES[1])[1][0] == chaos.answers[1][0]


def test_a_background_response_outlives_its_frontend(stage):
    frontend = stage.frontend(0)
    clients = [stage.clients["red", number] for number in range(2)]
    asked = LASTING | {"max_output_tokens": 1500}
    whole = clients[1].responses.create(model="tuned", **asked)
    assert follow(clients, "tuned", 6, frontend.kill, asked).output_text == whole.output_text
    wait_until(lambda: "was taken over" in stage.server.output)
    stage.wait_ready(without=[frontend.pid])


def test_chaos(chaos):
    chaos.run(360, QUICK_FAULTS)
    assert all(chaos.counts[name] for name in ("moves", "background", "accepted_drafts", "hung_up"))
