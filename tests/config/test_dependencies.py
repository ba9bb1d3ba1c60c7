"""The product imports only what a plain install brings, and each command only what it needs."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from dynamo_mm.cli.main import main
from dynamo_mm.config.extras import EXTRAS
from tests.support.media import image_bytes

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# These are imported only once `require_extra` has passed.
BEHIND_EXTRAS = {
    "bench/plots.py": "plots",
    "media/documents/letters.py": "convert",
    "media/documents/marks.py": "convert",
    "engine/voice.py": "speech",
    "serving/tracing.py": "tracing",
}
# They come with a CUDA build of torch, with TensorRT-LLM's image, and with a build.
ELSEWHERE = {"triton", "tensorrt_llm", "setuptools"}


def names(requirements):
    return {re.sub(r"[_.]", "-", re.match(r"[\w.-]+", each)[0]).lower() for each in requirements}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def loaded_by(*modules):
    program = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_every_import_is_declared():
    owners, undeclared = metadata.packages_distributions(), set()
    for folder in ("dynamo_mm", "router", "workers"):
        for path in (ROOT / folder).rglob("*.py"):
            extra = BEHIND_EXTRAS.get(str(path.relative_to(ROOT / folder)))
            optional = PROJECT["optional-dependencies"].get(extra, [])
            declared = names(PROJECT["dependencies"] + optional)
            for module in set(imports(path)) - sys.stdlib_module_names - {"dynamo_mm", *ELSEWHERE}:
                if not declared & names(owners.get(module, [module])):
                    undeclared.add(f"{path.relative_to(ROOT)}: {module}")
    assert not undeclared


def test_no_command_or_actor_loads_an_extra_as_it_starts():
    commands = [f"cli.{path.stem}" for path in (ROOT / "dynamo_mm/cli").glob("[a-z]*.py")]
    others = ["api.actor", "api.app", "client.convert.job", "client.llm", "engine.torch_engine"]
    loaded = loaded_by(*(f"dynamo_mm.{name}" for name in commands + others))
    assert not loaded & {module for modules in EXTRAS.values() for module in modules}


def test_commands_that_only_talk_to_a_server_load_nothing_large():
    commands = ("main", "chat", "status", "scale", "deploy", "remove", "key", "batch")
    loaded = loaded_by(*(f"dynamo_mm.cli.{name}" for name in commands))
    large = {"PIL", "av", "huggingface_hub", "jinja2", "numpy", "pydantic", "ray", "torch"}
    assert not loaded & {*large, "importlib.metadata", "psutil", "transformers"}


@pytest.mark.parametrize(
    ("extra", "line"),
    [
        ("convert", "convert page.png -o page.md"),
        ("plots", "bench --results old.json --plot out.png"),
        ("speech", "serve voice.onnx --port 0"),
        ("tracing", "serve --otlp-traces-endpoint grpc://127.0.0.1:4317"),
    ],
)
def test_the_error_names_the_missing_extra(extra, line, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("page.png").write_bytes(image_bytes())
    monkeypatch.setitem(sys.modules, EXTRAS[extra][-1], None)
    assert main(line.split()) == 1
    assert f"pip install '.[{extra}]'" in capsys.readouterr().err
    assert extra in PROJECT["optional-dependencies"]
