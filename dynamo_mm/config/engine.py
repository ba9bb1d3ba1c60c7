"""Settings of one worker's engine."""

from dataclasses import dataclass

DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class EngineConfig:
    dtype: str = "auto"
    quantization: str | None = None
    tensor_parallel_size: int = 1
    max_num_tokens: int = 2048
    max_batch_size: int = 256
    max_seq_len: int | None = None
    enable_chunked_prefill: bool = True
    token_gap_target_ms: float = 60.0
    embedding_cache_gb: float = 1.0

    tokens_per_block: int = 32
    enable_block_reuse: bool = True
    kv_max_tokens: int | None = None
    kv_max_bytes: int | None = None

    transfer_backend: str = "DEFAULT"  # NIXL where it is installed, else RAY
    kv_transfer_timeout_ms: int = 30_000

    # These apply on CUDA. None stands for "not set", so that a CPU worker can report the others.
    free_gpu_memory_fraction: float | None = None
    disable_overlap_scheduler: bool | None = None
    cuda_graph_batch_sizes: tuple[int, ...] | None = None  # empty turns graphs off
