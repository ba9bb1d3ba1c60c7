"""What release 0.1 (commit d10edc5) offered still works. It wrote the files in RELEASE."""

import argparse
import json
import shutil
from pathlib import Path

import pytest

from dynamo_mm import Client, Embeddings
from dynamo_mm.bench.results import Results
from dynamo_mm.cli import serve
from dynamo_mm.cli.check import says
from dynamo_mm.cli.main import main
from dynamo_mm.config import engine_keys
from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.config.flags import KEYWORDS, read_deployment
from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.models.download import fetch_model
from tests.compatibility import surface
from tests.support.local import local_deployment

RELEASE = Path(__file__).with_name("release_0_1")
SURFACE = json.loads((RELEASE / "surface.json").read_bytes())


def part_of(today, released):
    """Today's value, without what was added since."""
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(part_of, today, released))
    if not (isinstance(today, dict) and isinstance(released, dict)):
        return today
    return {key: part_of(today[key], released[key]) for key in released if key in today}


def assert_kept(today, released):
    assert part_of(today, released) == released


@pytest.fixture(scope="module")
def server():
    frontend = {"media": MediaPolicy(enable_mm_embeds=True)}
    settings = {"engine": {"max_seq_len": 512}, "frontend": frontend}
    with local_deployment(fetch_model(DEFAULT_MODEL), **settings) as deployment:
        yield deployment


def test_commands_and_flags():
    assert_kept(surface.commands(), SURFACE["commands"])


def test_python_names_and_their_parameters():
    today = surface.python_names()
    assert_kept(today, SURFACE["python"])
    for name, released in SURFACE["python"].items():
        added = [today[name][key] for key in today[name].keys() - released.keys()]
        assert all(each.startswith("var_") or not each.endswith("required") for each in added), name


def test_keywords_of_llm():
    flags = {name.removeprefix("serve --") for name in SURFACE["commands"] if "serve --" in name}
    assert {flag.replace("-", "_") for flag in flags - {"help", "model-path"}} <= KEYWORDS.keys()


def test_engine_keys_are_accepted_or_name_their_successor():
    accepted = engine_keys.KNOWN - engine_keys.UNSUPPORTED.keys()
    assert set(SURFACE["engine_keys"]) <= {*accepted, *engine_keys.RETIRED}


@pytest.mark.parametrize("flags", SURFACE["settings"])
def test_defaults_and_engine_files_mean_the_same(flags, monkeypatch):
    monkeypatch.chdir(RELEASE)
    monkeypatch.delenv("DYNAMO_MM_API_KEY", raising=False)
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    config = read_deployment(vars(parser.parse_args(flags.split())))
    assert_kept(surface.settings(config), SURFACE["settings"][flags])


def test_routes_and_metrics(server):
    with Client(server.url) as client:
        client.generate("Hi", max_tokens=2)
    assert set(SURFACE["routes"]) <= set(surface.routes(server.url))
    assert_kept(surface.metrics(server.url), SURFACE["metrics"])


def test_an_embedding_file_is_understood(server):
    file = RELEASE / "red_disc.safetensors"
    with Client(server.url) as client:
        question = "What colour is the circle?"
        answer = client.generate(Embeddings(file), question, max_tokens=8, temperature=0)
    assert says("red", answer.text)


def test_benchmark_results_open_whole(capsys):
    file = RELEASE / "bench.json"
    assert_kept(Results.load(file).model_dump(mode="json"), json.loads(file.read_bytes()))
    assert main(["bench", "--results", str(file)]) == 0
    assert "release" in capsys.readouterr().out


def test_a_batch_goes_on_from_its_output(server, tmp_path):
    output = Path(shutil.copy(RELEASE / "batch_output.jsonl", tmp_path))
    released = [json.loads(line) for line in output.read_bytes().splitlines()]
    command = ["batch", str(RELEASE / "batch_input.jsonl"), "-o", str(output), "--url", server.url]
    assert main(command) == 1
    *kept, retried = map(json.loads, output.read_bytes().splitlines())
    assert kept == [row for row in released if not row["error"]] and len(kept) == 2
    (failed,) = [row for row in released if row["error"]]
    assert (retried["id"], retried["error"]["line"]) == (failed["id"], failed["error"]["line"])
