import shlex
import subprocess
import sys
from dataclasses import fields

import pytest

from dynamo_mm.config.deployment import DEFAULT_MODEL, DeploymentConfig, RoleConfig
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.frontend import FrontendConfig, MediaPolicy
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.errors import StartupError


def test_no_flags_give_one_aggregated_worker_with_the_defaults(configure):
    assert configure() == DeploymentConfig(
        DEFAULT_MODEL, FrontendConfig(DEFAULT_MODEL), {"aggregated": RoleConfig(1)}
    )


def test_every_setting_has_a_flag():
    configs = (DeploymentConfig, RoleConfig, FrontendConfig, MediaPolicy, RouterConfig)
    names = {field.name for config in configs for field in fields(config)}
    parts = {"frontend", "roles", "router", "media", "count", "engine", "others", "otel_variables"}
    assert names - FLAGS.keys() == parts


def test_flags_reach_their_settings(configure, tmp_path):
    config = configure(
        *shlex.split(
            f"""--model-path org/m --served-model-name m --host [::1] --port 0 --dtype float32
            --quantization int8 --kv-block-size 16 --modality text --enable-mm-embeds
            --allowed-local-media-path {tmp_path} --allowed-media-domains a.test,b.test c.test
            --limit-mm-per-prompt '{{"image": 2}}' --mm-processor-kwargs '{{"fps": 2}}'
            --router-mode round_robin --migration-limit 0 --frontends 2 --drain-timeout 1.5"""
        )
    )
    media = MediaPolicy(
        tmp_path,
        ("a.test", "b.test", "c.test"),
        enable_mm_embeds=True,
        limit_mm_per_prompt={"image": 2},
    )
    engine = EngineConfig(dtype="float32", quantization="int8", tokens_per_block=16)
    assert config == DeploymentConfig(
        "org/m",
        FrontendConfig(
            "m", host="::1", port=0, text_only=True, mm_processor_kwargs={"fps": 2}, media=media
        ),
        {"aggregated": RoleConfig(1, engine)},
        RouterConfig(router_mode="round-robin", migration_limit=0),
        frontends=2,
        drain_timeout=1.5,
    )


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ("--workers 3 --encode 0", {"aggregated": 3}),
        ("--encode 2", {"encode": 2, "aggregated": 1}),
        ("--decode 2", {"prefill": 1, "decode": 2}),
        ("--encode 1 --prefill 2 --decode 3", {"encode": 1, "prefill": 2, "decode": 3}),
    ],
)
def test_counts_choose_the_topology(configure, flags, counts):
    assert {role: c.count for role, c in configure(*flags.split()).roles.items()} == counts


def test_a_placement_for_one_role_beats_one_for_all(configure):
    flags = "--prefill 1 --gpus decode:0.5 --gpus 1 --devices prefill:0,1 --threads 2"
    roles = configure(*flags.split(), "--labels", "decode:zone=b", "zone=a", "ray.io/x=y").roles
    assert roles == {
        "prefill": RoleConfig(1, EngineConfig(), 1, "0,1", 2, {"zone": "a", "ray.io/x": "y"}),
        "decode": RoleConfig(1, EngineConfig(), 0.5, None, 2, {"zone": "b", "ray.io/x": "y"}),
    }


def test_flags_beat_a_roles_file_which_beats_the_common_file(configure, write, caplog):
    common = write("max_batch_size: 2\nmax_num_tokens: 20\nprint_iter_log: true", "all.yaml")
    decode = write("max_num_tokens: 30\nprint_iter_log: true", "decode.yaml")
    roles = configure(
        *("--prefill", 1, "--max-batch-size", 1, "--max-seq-len", 99),
        *("--decode-engine-args", decode, "--extra-engine-args", common),
    ).roles
    shared = {"max_batch_size": 1, "max_seq_len": 99}
    assert roles["prefill"].engine == EngineConfig(max_num_tokens=20, **shared)
    assert roles["decode"].engine == EngineConfig(max_num_tokens=30, **shared)
    assert caplog.messages == ["These keys do not apply to this engine: print_iter_log"]


@pytest.mark.parametrize(
    ("flags", "content", "expected"),
    [
        ("--quantization none", "quantization: int8", {}),
        ("--enable-prefix-caching", "kv_cache_config: {enable_block_reuse: false}", {}),
        ("--kv-cache-memory-bytes 99", "kv_cache_config: {max_tokens: 5}", {"kv_max_bytes": 99}),
        ("--kv-cache-memory-bytes 99", "gpu_memory_utilization: 0.1", {"kv_max_bytes": 99}),
        (
            "--gpu-memory-utilization 0.9",
            "kv_cache_config: {free_gpu_memory_fraction: 0.1, max_gpu_total_bytes: 9}",
            {"gpu_memory_utilization": 0.9},
        ),
        ("--no-enforce-eager", "cuda_graph_config: null", {}),
    ],
)
def test_a_flag_beats_a_file_however_that_puts_it(configure, write, flags, content, expected):
    roles = configure(*flags.split(), "--extra-engine-args", write(content)).roles
    assert roles["aggregated"].engine == EngineConfig(**expected)


@pytest.mark.parametrize(
    ("common", "decode"),
    [
        ("dtype: float32", "dtype: bfloat16"),
        ("", "kv_cache_config.tokens_per_block: 8"),
        ("", "kv_cache_config.dtype: int8"),
        ("cache_transceiver_config.backend: RAY", "cache_transceiver_config.backend: NIXL"),
    ],
)
def test_roles_that_could_not_exchange_blocks_are_refused(configure, write, common, decode):
    files = ("--extra-engine-args", write(common, "a"), "--decode-engine-args", write(decode, "b"))
    with pytest.raises(StartupError, match=f"{decode.partition(':')[0]} must be the same"):
        configure("--prefill", 1, *files)


def test_the_api_key_comes_from_the_flag_or_else_the_environment(configure, monkeypatch):
    monkeypatch.setenv("DYNAMO_MM_API_KEY", "from-a-file\n")
    assert configure().frontend.api_key == "from-a-file"
    assert configure("--api-key", "flag").frontend.api_key == "flag"
    monkeypatch.setenv("DYNAMO_MM_API_KEY", "top secret")
    with pytest.raises(StartupError, match="DYNAMO_MM_API_KEY") as refusal:
        configure()
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "flags",
    [
        "--port 65536",
        "--host localhost:8000",
        "--api-key ''",
        "--model ''",
        "--dtype fp8",
        "--workers 2 --decode 1",
        "--prefill 0",
        "--encode 1 --modality text",
        "--text-only --modality multimodal",
        "--queue-timeout nan",
        "--video-pruning-rate 1",
        "--mm-processor-kwargs [1]",
        "--limit-mm-per-prompt smell=1",
        "--limit-mm-per-prompt image",
        "--allowed-local-media-path /no/such/folder",
        "--allowed-media-domains ''",
        "--prefill-engine-args any.yaml",
        "--gpus 1.5",
        "--gpus decode:1",
        "--threads decoder:1",
        "--devices aggregated=0",
        "--labels zone",
    ],
)
def test_a_mistake_is_one_line_that_names_the_flag(configure, flags):
    with pytest.raises(StartupError, match=f"^{flags.split()[0]}[^\n]+$"):
        configure(*shlex.split(flags))


def test_a_missing_engine_file_is_named(configure):
    with pytest.raises(StartupError, match=r"cannot read missing\.yaml"):
        configure("--extra-engine-args", "missing.yaml")


def test_reading_flags_imports_nothing_heavy():
    code = "import sys, dynamo_mm.cli.flags; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "pydantic", "numpy", "aiohttp", "transformers"} & set(modules)
