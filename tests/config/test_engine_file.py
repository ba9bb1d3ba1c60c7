from dataclasses import fields

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_mm.config import engine_keys
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.engine_file import read_engine_file
from dynamo_mm.errors import StartupError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

DYNAMO_STYLE = """\
backend: pytorch
trust_remote_code: true
tensor_parallel_size: 1
moe_expert_parallel_size: 1
max_batch_size: 16
max_num_tokens: 8192  # é
cuda_graph_config: null
kv_cache_config:
  dtype: auto
  enable_block_reuse: false
  free_gpu_memory_fraction: 0.30
cache_transceiver_config:
  backend: default
  max_tokens_in_buffer: 8448
disable_overlap_scheduler: true
print_iter_log: true
"""


@pytest.mark.parametrize(
    "content",
    [
        DYNAMO_STYLE,
        DYNAMO_STYLE.replace("\n", "\r\n").encode("utf-8-sig"),
        DYNAMO_STYLE.encode("utf-16"),
        f"---\n{DYNAMO_STYLE}---\n",
        DYNAMO_STYLE.replace("false", "False").replace(": 16", ': "016"'),
    ],
    ids=["clean", "bom-crlf", "utf-16", "document-marks", "other-spellings"],
)
def test_a_dynamo_file_loads_however_it_was_saved(write, content):
    ignored = []
    assert EngineConfig(**read_engine_file(write(content), ignored)) == EngineConfig(
        max_batch_size=16,
        max_num_tokens=8192,
        cuda_graph_batch_sizes=(),
        enable_block_reuse=False,
        free_gpu_memory_fraction=0.3,
        disable_overlap_scheduler=True,
    )
    assert ignored == [
        "trust_remote_code",
        "cache_transceiver_config.max_tokens_in_buffer",
        "print_iter_log",
    ]


def test_every_engine_setting_has_a_key():
    settable = {each.name for each in engine_keys.SETTINGS.values()}
    assert settable == {field.name for field in fields(EngineConfig)}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("# nothing\n", {}),
        ("max_seq_len:\nspeculative_config: null\nkv_cache_config:", {}),
        ("max_batch_size: 016", {"max_batch_size": 16}),
        ("kv_cache_config: {max_gpu_total_bytes: 8e9}", {"kv_max_bytes": 8 * 10**9}),
        ("kv_cache_config.max_gpu_total_bytes: 0", {"kv_max_bytes": None}),
        ("cache_transceiver_config: {backend: ucx}", {"transfer_backend": "NIXL"}),
    ],
)
def test_values_mean_what_a_person_would_expect(write, content, expected):
    assert read_engine_file(write(content), []) == expected


@pytest.mark.parametrize(
    ("content", "sizes"),
    [
        ("cuda_graph_config: null", ()),
        ("cuda_graph_config: {}", None),
        ("cuda_graph_config: {max_batch_size: 20}", (1, 2, 4, 8, 16, 20)),
        ("cuda_graph_config: {batch_sizes: [4, 1, 4], max_batch_size: 4}", (1, 4)),
        ("cuda_graph_config.batch_sizes: [2]", (2,)),
        ("cuda_graph_config.max_batch_size: 8\ncuda_graph_config:", ()),
    ],
)
def test_every_spelling_of_cuda_graphs_gives_batch_sizes(write, content, sizes):
    assert read_engine_file(write(content), []) == {"cuda_graph_batch_sizes": sizes}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nmax_bach_size: 4", "line 2: max_bach_size .* did you mean max_batch_size"),
        ("max-batch-size: 4", "did you mean max_batch_size"),
        ("kv_cache_config: {enable_blok_reuse: no}", "mean kv_cache_config.enable_block_reuse"),
        ("kv_cache_config:\nenable_block_reuse: no", "kv_cache_config.enable_block_reuse.*indent"),
        ("dtype: auto\ndtype: float32", "line 2: dtype is already set on line 1"),
        ("lora_config: {max_loras: 1}\nlora_config.max_loras: 1", "max_loras is already set"),
        ("&a {kv_cache_config: *a}", "kv_cache_config.kv_cache_config is not a known key"),
        ("speculative_config: {max_draft_len: 1, num_nextn_predict_layers: 2}", "already set"),
        ("enable_overlap_scheduler: on", "line 1: .* write disable_overlap_scheduler"),
        ("pytorch_backend_config: {dtype: auto}", "write its keys at the top level"),
        ("max_num_tokens: 8,192", "max_num_tokens must be a whole number .* not '8,192'"),
        ("max_num_tokens: true", "max_num_tokens must be a whole number"),
        ("max_num_tokens: 1.5", "max_num_tokens must be a whole number"),
        ("max_num_tokens: [1]", "max_num_tokens must be a single value"),
        ("enable_chunked_prefill: 2", "must be true or false"),
        ("kv_cache_config: 4", "kv_cache_config must hold"),
        ("kv_cache_config: {free_gpu_memory_fraction: 90}", "at most 1"),
        ("cuda_graph_config.batch_sizes: 4", "must be a list"),
        ("cuda_graph_config: {batch_sizes: [8], max_batch_size: 4}", "goes above"),
        ("pipeline_parallel_size: 8", "pipeline_parallel_size cannot be '8'"),
        ("kv_cache_dtype: fp8", "write kv_cache_config.dtype"),
        ("kv_cache_config: {dtype: nvfp4}", "kv_cache_config.dtype must be"),
        ("cache_transceiver_config: {backend: MPI}", "backend must be one of"),
        ("speculative_config: {decoding_type: Eagle}", "decoding_type"),
        ("kv_cache_config:\n\tmax_tokens: 1", "line 2: not valid YAML"),
        ("dtype:\xa0auto\nmax_batch_size: 4", "no-break spaces"),
        ("max_batch_size:4", "a space after each colon"),
        ("dtype: auto\n---\ndtype: auto", "2 YAML documents"),
        (b"# caf\xe9\ndtype: auto", "UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file(write, content, message):
    with pytest.raises(StartupError, match=f"engine.yaml.*{message}"):
        read_engine_file(write(content), [])


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("yaml") / "engine.yaml"


counts = st.integers(2, 2**40)


@seeded
@given(
    top=st.fixed_dictionaries(
        {},
        optional={
            "max_num_tokens": counts,
            "max_seq_len": counts,
            "enable_chunked_prefill": st.booleans(),
            "embedding_cache_gb": st.floats(1e-9, 1e9),
        },
    ),
    kv=st.fixed_dictionaries(
        {}, optional={"tokens_per_block": counts, "free_gpu_memory_fraction": st.floats(1e-9, 1)}
    ),
    flow=st.booleans(),
    quotes=st.sampled_from([None, '"']),
)
def test_settings_survive_any_style_of_yaml(scratch, top, kv, flow, quotes):
    document = {**top, "kv_cache_config": kv}
    scratch.write_text(yaml.safe_dump(document, default_flow_style=flow, default_style=quotes))
    assert read_engine_file(scratch, []) == top | kv


names = st.sampled_from(sorted({key.rpartition(".")[2] for key in engine_keys.KNOWN})) | st.text()
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=4,
)
documents = st.dictionaries(st.sampled_from(sorted(engine_keys.KNOWN)) | names, values, max_size=3)


@seeded
@given(documents.map(lambda document: yaml.safe_dump(document).encode()) | st.binary())
def test_any_file_loads_or_is_refused_in_one_line(scratch, content):
    scratch.write_bytes(content)
    try:
        EngineConfig(**read_engine_file(scratch, []))
    except StartupError as error:
        assert str(scratch) in str(error) and len(str(error).splitlines()) == 1
