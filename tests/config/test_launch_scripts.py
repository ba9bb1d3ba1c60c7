"""The scripts run in a copy of the checkout, where the server is a program that echoes."""

import shutil
import subprocess
from pathlib import Path

import pytest

from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.config.frontend import FrontendConfig

ROOT = Path(__file__).parents[2]


def install_echo(folder):
    folder.mkdir(parents=True)
    (folder / "dynamo-mm").write_text('#!/bin/sh\nprintf "%s\\n" "$$" "$0" "$@"\n')
    (folder / "dynamo-mm").chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    checkout = tmp_path / "a checkout"
    for name in ("launch", "engine_configs"):
        shutil.copytree(ROOT / name, checkout / name)
    install_echo(checkout / ".venv/bin")
    install_echo(tmp_path / "bin")
    return checkout


@pytest.fixture
def launch(checkout, tmp_path):
    def run(script, *arguments, **variables):
        """The program that took over the script's process, and its flags."""
        with subprocess.Popen(
            [checkout / "launch" / script, *arguments],
            env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin", **variables},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            pid, program, command, *flags = process.communicate()[0].splitlines()
        assert (int(pid), command) == (process.pid, "serve")
        return Path(program), flags

    return run


@pytest.mark.parametrize(
    ("script", "roles"),
    [
        ("agg.sh", {"aggregated"}),
        ("disagg.sh", {"prefill", "decode"}),
        ("epd_disagg.sh", {"encode", "prefill", "decode"}),
    ],
)
def test_each_script_starts_its_topology_without_a_note(launch, configure, caplog, script, roles):
    flags = launch(script)[1]
    config = configure(*flags)
    assert config.roles.keys() == roles
    assert sum(flag.endswith(".yaml") for flag in flags) == len(roles)
    assert config.frontend == FrontendConfig(DEFAULT_MODEL)
    assert all(role.devices is None for role in config.roles.values())
    assert not caplog.messages


def test_dynamos_variables_are_honoured(launch, configure, write, tmp_path):
    roles = {"encode": 2, "prefill": 3, "decode": 4}
    variables = {
        "MODEL_PATH": "my models/$one",
        "SERVED_MODEL_NAME": "-m",
        "DYN_HTTP_PORT": "8123",
        "DISAGGREGATION_STRATEGY": "prefill_first",
        "ALLOWED_LOCAL_MEDIA_PATH": str(tmp_path),
        "MAX_FILE_SIZE_MB": "50",
    }
    for role, n in roles.items():
        variables[f"{role.upper()}_ENGINE_ARGS"] = str(write(f"max_batch_size: {n}", role))
        variables[f"{role.upper()}_CUDA_VISIBLE_DEVICES"] = f"0,{n}"
    config = configure(*launch("epd_disagg.sh", **variables)[1])
    frontend, media = config.frontend, config.frontend.media
    assert (config.model, frontend.served_model_name) == ("my models/$one", "-m")
    assert (frontend.port, config.router.disaggregation_strategy) == (8123, "prefill_first")
    assert (media.allowed_local_media_path, media.max_file_size_mb) == (tmp_path, 50)
    for role, n in roles.items():
        assert config.roles[role].engine.max_batch_size == n
        assert config.roles[role].devices == f"0,{n}"

    flags = launch("agg.sh", MODALITY="text", AGG_ENGINE_ARGS=str(write("max_batch_size: 5")))[1]
    config = configure(*flags)
    assert config.frontend.text_only
    assert config.roles["aggregated"].engine.max_batch_size == 5


def test_arguments_override_variables(launch, configure):
    config = configure(*launch("disagg.sh", "--port", "9", "--decode", "3", DYN_HTTP_PORT="8")[1])
    assert (config.frontend.port, config.roles["decode"].count) == (9, 3)


@pytest.mark.parametrize("script", ["agg.sh", "disagg.sh", "epd_disagg.sh"])
def test_what_is_typed_beats_the_shipped_files(launch, configure, write, script):
    for typed in (
        ["--max-num-seqs", "8"],
        ["--extra-engine-args", write("max_batch_size: 8")],
        ["--config", write("max-num-seqs: 8", "flags.yaml")],
    ):
        roles = configure(*launch(script, *typed)[1]).roles
        assert {role.engine.max_batch_size for role in roles.values()} == {8}


def test_the_checkouts_environment_comes_before_the_path(launch, checkout, tmp_path):
    assert launch("agg.sh")[0] == checkout / ".venv/bin/dynamo-mm"
    shutil.rmtree(checkout / ".venv")
    assert launch("agg.sh")[0] == tmp_path / "bin/dynamo-mm"
