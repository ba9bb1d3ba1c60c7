import argparse
import json
import shlex
import shutil
import sys
from types import SimpleNamespace

import openai
import pytest

from dynamo_mm.cli import serve
from dynamo_mm.config.flags import read_deployment
from dynamo_mm.control.deployment import Deployment
from dynamo_mm.errors import StartupError
from tests.engine.trtllm.conftest import STAND_IN, answer, only_on_stand_in, url
from tests.support.media import image_url


@only_on_stand_in
def test_a_worker_runs_in_its_own_environment_on_a_checkpoint_that_only_it_reads(
    checkpoint, ours, tmp_path
):
    model = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    quantized = config | {"quantization_config": {"quant_method": "modelopt"}}
    (model / "config.json").write_text(json.dumps(quantized))
    python = tmp_path / "trtllm-python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(STAND_IN)} exec {sys.executable} "$@"\n')
    python.chmod(0o755)

    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    flags = ["--model", str(model), "--runtime-env", json.dumps({"py_executable": str(python)})]
    flags += ["--engine", "trtllm", "--tensor-parallel-size", "2", "--gpus", "0", "--port", "0"]
    args = parser.parse_args([*flags, "--served-model-name", "test"])
    with (
        Deployment(read_deployment(vars(args))) as deployment,
        openai.OpenAI(base_url=f"{deployment.url}/v1", api_key="none", max_retries=0) as client,
    ):
        part = url(image_url())
        assert answer(SimpleNamespace(client=client), part) == answer(ours("qwen2_5_vl"), part)


@pytest.mark.parametrize(
    ("runtime_env", "cause"),
    [
        ({"py_executable": "absent-python"}, "absent-python: not found"),
        ({"py_executable": f"{sys.executable} -IS"}, "No module named 'ray'"),
        ({"py_executable": "$MINE", "env_vars": {"MINE": "false"}}, "exit status 1"),
        ({"py_executable": sys.executable, "env_vars": ["A=1"]}, "env_vars must be an object"),
    ],
)
def test_a_python_that_cannot_run_a_worker_is_refused_before_any_download(runtime_env, cause):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    flags = ["--model", "/absent", "--engine", "trtllm", "--port", "0"]
    args = parser.parse_args([*flags, "--runtime-env", json.dumps(runtime_env)])
    with pytest.raises(StartupError, match=cause), Deployment(read_deployment(vars(args))):
        pass
