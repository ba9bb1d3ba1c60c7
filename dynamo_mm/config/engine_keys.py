"""What each key of an engine file means here. The names are TensorRT-LLM 1.2's."""

from dynamo_mm.config.engine import GRAPH_LIMIT, EngineConfig
from dynamo_mm.config.setting import settings_of
from dynamo_mm.config.values import Reader, boolean, whole

GRAPHS = "cuda_graph_config"
GRAPH_SIZES = f"{GRAPHS}.batch_sizes"
DRAFT_KIND = "speculative_config.decoding_type"

SETTINGS = {key: each for each in settings_of(EngineConfig) for key in each.keys}

SECTIONS = (
    "kv_cache_config",
    "cache_transceiver_config",
    GRAPHS,
    "speculative_config",
    "lora_config",
)
# Keys of earlier versions, and what to write in their place.
RETIRED = {
    "pytorch_backend_config": "its keys at the top level",
    "use_cuda_graph": f"`{GRAPHS}: null` for false, and nothing for true",
    "cuda_graph_batch_sizes": GRAPH_SIZES,
    "cuda_graph_max_batch_size": GRAPH_LIMIT,
    "cuda_graph_padding_enabled": f"{GRAPHS}.enable_padding",
    f"{GRAPHS}.padding_enabled": f"{GRAPHS}.enable_padding",
    "enable_overlap_scheduler": "disable_overlap_scheduler, with the opposite value",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "cache_transceiver_config.max_num_tokens": "cache_transceiver_config.max_tokens_in_buffer",
    "autotuner_enabled": "enable_autotuner",
    "enable_trtllm_sampler": "sampler_type",
    "torch_compile_enabled": "torch_compile_config",
    "moe_backend": "moe_config.backend",
    "moe_load_balancer": "moe_config.load_balancer",
    "moe_max_num_tokens": "moe_config.max_num_tokens",
}

_ONLY_TENSORS = "this engine divides a model only by tensor_parallel_size"
_FLAG = "give the model with --model"

# Keys that work at one value only: its reader, that value, and what to do about any other.
FIXED: dict[str, tuple[Reader, object, str]] = {
    "pipeline_parallel_size": (whole(1), 1, _ONLY_TENSORS),
    "context_parallel_size": (whole(1), 1, _ONLY_TENSORS),
    "moe_expert_parallel_size": (whole(1), 1, _ONLY_TENSORS),
    "moe_tensor_parallel_size": (whole(1), 1, _ONLY_TENSORS),
    "moe_cluster_parallel_size": (whole(1), 1, _ONLY_TENSORS),
    "max_beam_width": (whole(1), 1, "there is no beam search"),
    "backend": (str.lower, "pytorch", "the engine runs on PyTorch"),
    "load_format": (str.lower, "auto", "weights always come from the checkpoint"),
    "checkpoint_format": (str.lower, "hf", "checkpoints must be in the Hugging Face format"),
    "force_dynamic_quantization": (boolean, False, "use `quantization: int8`"),
    "mm_encoder_only": (boolean, False, "start encode workers with --encode"),
}

# Keys that would change the answers or the model, so any value but null is an error.
UNSUPPORTED = {
    "model": _FLAG,
    "tokenizer": "the tokenizer comes from the model's folder",
    "revision": f"download that revision and {_FLAG}",
    "tokenizer_revision": f"download that revision and {_FLAG}",
    "model_kwargs": "change config.json in a copy of the model",
    "max_input_len": "limit the context with max_seq_len",
    "build_config": "put max_num_tokens, max_batch_size and max_seq_len at the top level",
    "quant_config": "use `quantization: int8`",
    "lora_config.lora_dir": "name adapters with --lora-modules",
    "decoding_config": "use speculative_config",
    "speculative_config.use_relaxed_acceptance_for_thinking": "drafts never change an answer",
    "sparse_attention_config": "attention is always exact",
    "env_overrides": "set the variables where the server starts",
    "kv_connector_config": "use --disk-cache-gb and --host-cache-gb",
    "kv_cache_config.max_attention_window": "attention windows come from the model",
    "kv_cache_config.sink_token_length": "attention windows come from the model",
}

# Keys that tune parts of TensorRT-LLM which this engine lacks or sizes by itself.
IGNORED = frozenset(
    {
        "allreduce_strategy",
        "attention_dp_config",
        "attn_backend",
        "batch_wait_max_tokens_ratio",
        "batch_wait_timeout_iters",
        "batch_wait_timeout_ms",
        "cache_transceiver_config.kv_transfer_sender_future_timeout_ms",
        "cache_transceiver_config.max_tokens_in_buffer",
        f"{GRAPHS}.enable_padding",
        "enable_attention_dp",
        "enable_autotuner",
        "enable_iter_perf_stats",
        "enable_iter_req_stats",
        "enable_layerwise_nvtx_marker",
        "enable_lm_head_tp_in_adp",
        "enable_min_latency",
        "garbage_collection_gen0_threshold",
        "gpus_per_node",
        "guided_decoding_backend",
        "iter_stats_max_iterations",
        "kv_cache_config.copy_on_partial_reuse",
        "kv_cache_config.enable_partial_reuse",
        "kv_cache_config.event_buffer_max_size",
        "kv_cache_config.mamba_ssm_cache_dtype",
        "kv_cache_config.onboard_blocks",
        "lora_config.lora_target_modules",
        "lora_config.max_cpu_loras",
        "lora_config.max_lora_rank",
        "moe_config",
        "num_postprocess_workers",
        "orchestrator_type",
        "perf_metrics_max_requests",
        "print_iter_log",
        "request_stats_max_iterations",
        "return_perf_metrics",
        "sampler_type",
        "scheduler_config",
        "skip_tokenizer_init",
        "speculative_config.is_keep_all",
        "speculative_config.is_public_pool",
        "speculative_config.is_use_oldest",
        "speculative_config.max_concurrency",
        "speculative_config.max_matching_ngram_size",
        "stream_interval",
        "torch_compile_config",
        "trust_remote_code",
    }
)

KNOWN = frozenset({*SETTINGS, *SECTIONS, *FIXED, *UNSUPPORTED, *IGNORED, GRAPH_SIZES, DRAFT_KIND})


def current(name: str) -> str:
    if name in RETIRED:
        raise ValueError(f"{name} is not a key of TensorRT-LLM 1.2: write {RETIRED[name]}")
    return name
