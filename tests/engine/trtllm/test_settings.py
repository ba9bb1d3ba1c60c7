import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dynamo_mm.cli import join, serve
from dynamo_mm.config.flags import read_deployment
from dynamo_mm.errors import StartupError
from tests.engine.trtllm.conftest import IS_REAL

ROOT = Path(__file__).parents[3]
FILE = """\
backend: pytorch
tensor_parallel_size: 2
pipeline_parallel_size: "2"
moe_config: {backend: TRTLLM}
max_seq_len:
kv_cache_config:
  dtype: fp8
  enable_block_reuse: false
cache_transceiver_config:
  backend: default
  max_tokens_in_buffer: 8448
cuda_graph_config:
  batch_sizes: [1, 2]
disable_overlap_scheduler: true
print_iter_log: true
"""


def configure(*words):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    flags = ["--engine", "trtllm", "--runtime-env", "{}", *map(str, words)]
    return read_deployment(vars(parser.parse_args(flags)))


def assert_accepted(arguments):
    from tensorrt_llm import llmapi

    assert llmapi.TorchLlmArgs(model="any", **arguments).model == "any"


def test_files_and_flags_become_arguments_that_it_takes(serving, tmp_path):
    common, decode = tmp_path / "all.yaml", tmp_path / "decode.yaml"
    common.write_bytes(FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    decode.write_text("cuda_graph_config: null\nkv_cache_config: {max_tokens: 99}")
    roles = configure(
        *("--prefill", 1, "--extra-engine-args", common, "--decode-engine-args", decode),
        *("--tensor-parallel-size", 4, "--kv-block-size", 64),
    ).roles
    cache = {"tokens_per_block": 64, "dtype": "fp8", "enable_block_reuse": False}
    expected = {
        "backend": "pytorch",
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 2,
        "disable_overlap_scheduler": True,
        "print_iter_log": True,
        "moe_config": {"backend": "TRTLLM"},
        "kv_cache_config": cache,
        "cache_transceiver_config": {"backend": "DEFAULT", "max_tokens_in_buffer": 8448},
        "cuda_graph_config": {"batch_sizes": [1, 2]},
    }
    assert roles["prefill"].engine.arguments == expected
    changed = {"cuda_graph_config": None, "kv_cache_config": cache | {"max_tokens": 99}}
    assert roles["decode"].engine.arguments == expected | changed
    assert roles["decode"].ranks == 8
    for role in roles.values():
        assert_accepted(role.engine.arguments)
    (eager,) = configure("--enforce-eager", "--extra-engine-args", common).roles.values()
    assert eager.engine.arguments["cuda_graph_config"] is None
    (sized,) = configure("--kv-cache-memory-bytes", 9, "--extra-engine-args", decode).roles.values()
    assert sized.engine.arguments["kv_cache_config"] == {"max_gpu_total_bytes": 9}


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("moe_backend: a", "", "line 1: .* write moe_config.backend"),
        (
            "kv_cache_config.dtype: a\nkv_cache_config: {dtype: b}",
            "",
            "line 2.* already set on line 1",
        ),
        ("model: other", "", "give the model with --model"),
        ("tensor_parallel_size: many", "", "line 1: tensor_parallel_size"),
        ("moe_config: !!python/name:os.system", "", "cannot be read"),
        ("", "--encode 1", "--encode does not apply"),
        ("", "--quantization int8", "--quantization does not apply"),
        ("", "--engine torch", "--runtime-env needs --engine trtllm"),
    ],
)
def test_mistakes_are_named(tmp_path, content, flags, cause):
    (tmp_path / "engine.yaml").write_text(content)
    with pytest.raises(StartupError, match=cause):
        configure("--extra-engine-args", tmp_path / "engine.yaml", *flags.split())


def test_every_shipped_file_is_accepted(serving):
    paths = sorted((ROOT / "engine_configs/trtllm").glob("*/*.yaml"))
    assert len(paths) == 6
    for path in paths:
        assert_accepted(configure("--extra-engine-args", path).roles["aggregated"].engine.arguments)


def test_the_multinode_example_gives_valid_commands(tmp_path, monkeypatch):
    docker = tmp_path / "docker"
    docker.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    docker.chmod(0o755)
    names = {"HEAD": "10.0.0.1", "RAY_AUTH_TOKEN": "secret", "MODEL_DIR": "/models/my llama"}

    def words_after(role, command):
        environment = names | {"PATH": f"{tmp_path}:{os.defpath}"}
        script = ROOT / "deploy/trtllm/multinode.sh"
        words = subprocess.check_output([script, role], env=environment, text=True).splitlines()
        return words[words.index(command) + 1 :]

    monkeypatch.chdir(ROOT / "engine_configs/trtllm")
    parser = argparse.ArgumentParser()
    join.add_arguments(parser)
    for name, role in configure(*words_after("head", "serve")).roles.items():
        assert (role.ranks, role.labels) == (8, {"role": name})
        assert parser.parse_args(words_after(name, "join")).labels == [f"role={name}"]


@pytest.mark.skipif(IS_REAL, reason="it is installed")
def test_without_the_library_one_line_says_how_to_get_it():
    command = [Path(sys.executable).with_name("dynamo-mm"), "serve", "--engine", "trtllm"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode
    assert "deploy/trtllm/Dockerfile" in line
