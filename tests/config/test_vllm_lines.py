"""Command lines and files written for `vllm serve`."""

import shlex

import pytest
import trustme

from dynamo_mm.config.flags import KEYWORDS, read_keywords
from dynamo_mm.config.vllm_flags import DONE_ANYWAY, LIMITED, NO_EFFECT
from dynamo_mm.errors import StartupError

TEMPLATE = "{% for m in messages %}\n{{ m.content }}{% endfor %}\n"


@pytest.fixture
def line(configure):
    return lambda text: configure(*shlex.split(text))


def engine(config):
    return config.roles["aggregated"].engine


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("org/m --max-model-len 4k", "--model org/m --max-seq-len 4000"),
        ("--max_model_len=32K org/m", "--model org/m --max-seq-len 32768"),
        ("--max-model-len -1 --dtype half", "--dtype float16"),
        (
            "--max-num-seqs 8 --max-num-batched-tokens 1.5k",
            "--max-batch-size 8 --max-num-tokens 1500",
        ),
        ("-tp 2 -dp 3 --block-size 16", "--tensor-parallel-size 2 --workers 3 --kv-block-size 16"),
        ("--language-model-only m", "--text-only --model m"),
        (
            "--limit-mm-per-prompt.image 4 m --limit-mm-per-prompt.video=0",
            "m --limit-mm-per-prompt image=4,video=0",
        ),
        (
            """--limit-mm-per-prompt '{"video": {"count": 1, "width": 9}}'""",
            "--limit-mm-per-prompt video=1",
        ),
        (
            "--media-io-kwargs.video.num_frames 8",
            """--media-io-kwargs '{"video": {"num_frames": 8}}'""",
        ),
        ("m --served-model-name a b c", "m --served-model-name a --model-aliases b,c"),
        (
            """--allowed-origins '["https://A.example:443/", "*"]'""",
            "--allowed-origins https://a.example '*'",
        ),
        ("m --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3", "m"),
        ("--enable-prefix-caching --enable-chunked-prefill -pp 1 --kv-cache-dtype auto", ""),
        ("--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype int8"),
    ],
)
def test_their_line_means_ours_without_a_warning(line, caplog, theirs, ours):
    assert line(theirs) == line(ours)
    assert not caplog.text


def test_flags_that_were_only_keys_here(line, write):
    keys = "enforce_eager: true\nenable_chunked_prefill: false\ngpu_memory_utilization: 0.8\n"
    keys += "kv_cache_config: {enable_block_reuse: false, max_gpu_total_bytes: 2147483648}"
    flags = "--enforce-eager --no-enable-chunked-prefill --gpu-memory-utilization 0.8"
    given = line(f"{flags} --no-enable-prefix-caching --kv-cache-memory-bytes 2G")
    assert given == line(f"--extra-engine-args {write(keys)}") != line("")
    keywords = {"max_model_len": 4000, "enable_prefix_caching": False}
    assert read_keywords(keywords) == line("--max-seq-len 4k --no-enable-prefix-caching --port 0")


def test_flags_without_effect_get_one_warning(line, caplog):
    flags = "--trust-remote-code m -O3 --mm-encoder-tp-mode data -q awq_marlin -cc.level 3"
    assert line(flags) == line("m")
    (record,) = caplog.records
    for name in ("--trust-remote-code", "--optimization-level", "--mm-encoder-tp-mode", "awq"):
        assert name in record.message


def test_no_flag_has_two_meanings():
    names = [*DONE_ANYWAY, *NO_EFFECT, *LIMITED, *(f"--{k.replace('_', '-')}" for k in KEYWORDS)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m -pp 2", "--pipeline-parallel-size cannot be '2'"),
        ("m --kv-cache-dtype fp4", "--kv-cache-dtype"),
        ("m --default-mm-loras {}", "--default-mm-loras is not supported"),
        ("m --speculative-config.method eagle", "eagle"),
        ("m -q bitsandbytes", "--quantization"),
        ("m --max-model-len 4x", "whole number"),
        ("m n", "already named"),
        ("m --max-modle-len 4", "--max-modle-len is not .*did you mean --max-model-len"),
        ("m --no-port 4", "--no-port is not a flag"),
        ("--mm-encoder-only m", "--mm-encoder-only is not supported"),
        ("m --seed", "--seed needs a value"),
        ("--served-model-name a org/m", "name the model before"),
        ("--api-key one secret", "takes one key; name the model before it$"),
        ("--allowed-origins example.com", "origins"),
        ("--chat-template missing.jinja", "missing.jinja cannot be read"),
        ("--chat-template '{% for m in messages %}'", "not valid Jinja"),
        ("--ssl-keyfile k.pem", "needs --ssl-certfile"),
        ("--engine trtllm --ray-address a:1 --gpu-memory-utilization 0.5", "does not apply"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, text, cause):
    with pytest.raises(StartupError, match=cause):
        line(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_flags_that_typed_ones_override(line, write, encoding):
    text = (
        "model: org/m\r\nport: 1\r\nmax_model_len: 8K\r\nserved-model-name: [a, b]\r\n"
        "trust-remote-code: true\r\nenable-prefix-caching: false\r\nenable-lora: false\r\n"
        "image-budget: off\r\nlimit-mm-per-prompt:\r\n  image: 2\r\napi-key: 0123\r\nrevision:\r\n"
    )
    file = write(text.encode(encoding))
    rest = "--max-seq-len 8192 --served-model-name a b --no-enable-prefix-caching"
    rest += " --limit-mm-per-prompt image=2 --api-key 0123"
    assert line(f"--config {file}") == line(f"org/m --port 1 {rest}")
    assert line(f"other --port 2 --config {file}") == line(f"other --port 2 {rest}")


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("--workers 2", "prefill: 1\ndecode: 1"),
        ("--decode 2", "data-parallel-size: 3"),
        ("--kv-cache-memory-bytes 9G", "gpu-memory-utilization: 0.1"),
        ("--no-text-only", "modality: text"),
        ("--runner pooling", "task: generate"),
        ("--kv-cache-dtype auto --enforce-eager", "kv-cache-dtype: fp8\nno-enforce-eager: true"),
    ],
)
def test_a_typed_flag_beats_a_config_file_however_that_puts_it(line, write, typed, stored):
    assert line(f"{typed} --config {write(stored)}") == line(typed)


def test_a_files_paths_start_at_its_folder(line, tmp_path):
    for name in ("tiny", "sql", "photos"):
        (tmp_path / name).mkdir()
    (tmp_path / "engine.yaml").write_text("max_num_tokens: 77")
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    (file := tmp_path / "server.yaml").write_text(
        "allowed-local-media-path: photos\nmodels:\n"
        "- {model: tiny, lora-modules: [sql=sql, far=org/far], extra-engine-args: engine.yaml}\n"
        "- {model: org/m, chat-template: chat.jinja, draft-model: ./tiny}"
    )
    local, named = line(f"--config {file}").models
    assert (local.model, local.name, named.model) == (str(tmp_path / "tiny"), "tiny", "org/m")
    assert local.lora_modules == {"sql": str(tmp_path / "sql"), "far": "org/far"}
    assert (engine(local).max_num_tokens, engine(named).draft_model) == (77, local.model)
    assert named.frontend.chat_template == "{{ messages }}"
    assert named.frontend.media.allowed_local_media_path == tmp_path / "photos"
    file.write_text("model: tiny")
    assert line(f"other --config {file}").name == "other"


def test_a_listed_model_takes_what_a_line_takes(line, write):
    file = write("models:\n- {model: m, served-model-name: [a, b], runner: pooling, seed: 0}")
    assert line(f"--config {file}") == line("m --served-model-name a b --runner pooling")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models:\n- model: a\n  model: b", "line 3: .*lack its dash"),
        ("models:\n- model: a\n  port: 1", "line 2: port is a setting of the whole server"),
        ("models: []", "line 1: models must be a list"),
        ("port: [1, 2]", "port takes one value"),
        ("port: 1\nmax-modle-len: 4", "line 2: .*did you mean max_model_len"),
        ("max-seq-len: 4\nmax_model_len: 5", "already set on line 1"),
        ("enforce-eager: maybe", "line 1: enforce-eager must be true or false"),
    ],
)
def test_a_mistake_in_a_config_file_has_its_line(line, write, text, cause):
    with pytest.raises(StartupError, match=cause):
        line(f"--config {write(text)}")


def test_a_template_file_is_read_however_it_was_saved(configure, write):
    file = write(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert configure("--chat-template", file) == configure("--chat-template", TEMPLATE)


def test_their_variables_count_where_ours_are_unset(line, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4")
    assert (line("").frontend.api_key, engine(line("")).kv_max_bytes) == ("theirs", 4 << 30)
    monkeypatch.setenv("DYNAMO_MM_API_KEY", "ours")
    given = line("--kv-cache-memory-bytes 1G")
    assert (given.frontend.api_key, engine(given).kv_max_bytes) == ("ours", 1 << 30)


def test_a_certificate_needs_its_own_key(line, write):
    one, other = (trustme.CA().issue_cert("localhost") for _ in range(2))
    flags = f"--ssl-certfile {write(one.cert_chain_pems[0].bytes(), 'c')} --ssl-keyfile"
    assert line(f"{flags} {write(one.private_key_pem.bytes(), 'k')}").frontend.tls_context()
    for key, cause in ((write(other.private_key_pem.bytes()), "its own key"), ("no", "No such")):
        with pytest.raises(StartupError, match=cause):
            line(f"{flags} {key}").frontend.tls_context()
