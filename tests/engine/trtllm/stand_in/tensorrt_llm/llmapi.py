from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, DirectoryPath, Field, InstanceOf


class RequestError(RuntimeError):
    pass


class _Strict(BaseModel, extra="forbid"):
    pass


class KvCacheConfig(_Strict):
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    free_gpu_memory_fraction: float = Field(0.9, ge=0, le=1)
    max_tokens: int | None = None
    max_gpu_total_bytes: int = 0
    tokens_per_block: int = 32
    dtype: str = "auto"


class CacheTransceiverConfig(_Strict):
    backend: Literal["DEFAULT", "UCX", "NIXL", "MOONCAKE", "MPI"] | None = None
    max_tokens_in_buffer: int | None = None
    kv_transfer_timeout_ms: int | None = Field(None, gt=0)


class CudaGraphConfig(_Strict):
    batch_sizes: list[int] | None = None
    max_batch_size: int = 0
    enable_padding: bool = False


class MoeConfig(_Strict):
    backend: str = "CUTLASS"
    max_num_tokens: int | None = None


class LoraConfig(_Strict):
    lora_target_modules: list[str] = Field(min_length=1)
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None


class DecodingBaseConfig(_Strict):
    max_draft_len: int = Field(gt=0)


class NGramDecodingConfig(DecodingBaseConfig):
    max_matching_ngram_size: int = 2


class DraftTargetDecodingConfig(DecodingBaseConfig):
    speculative_model_dir: DirectoryPath


class TorchLlmArgs(_Strict):
    model: str
    backend: Literal["pytorch"] | None = None
    dtype: str = "auto"
    trust_remote_code: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    enable_attention_dp: bool = False
    enable_chunked_prefill: bool = False
    disable_overlap_scheduler: bool = False
    print_iter_log: bool = False
    max_num_tokens: int = 8192
    max_batch_size: int | None = None
    max_seq_len: int | None = None
    stream_interval: int = 1
    sampler_type: Literal["auto", "TorchSampler", "TRTLLMSampler"] = "auto"
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()
    moe_config: MoeConfig = MoeConfig()
    cache_transceiver_config: CacheTransceiverConfig | None = None
    lora_config: LoraConfig | None = None
    speculative_config: InstanceOf[DecodingBaseConfig] | None = None


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    grammar: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int = 32
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    logprobs: int | None = None
    guided_decoding: GuidedDecodingParams | None = None

    def __post_init__(self):
        if not 0 <= (self.top_p or 0) <= 1 or (self.top_k or 0) < 0 or (self.temperature or 0) < 0:
            raise ValueError("top_p, top_k or temperature is out of range")
        if self.max_tokens < 1 or (self.min_tokens or 0) < 0:
            raise ValueError("max_tokens or min_tokens is out of range")
        if not 0 <= (self.seed or 0) < 2**64:
            raise TypeError("the seed must be an unsigned 64-bit integer")

    @property
    def _greedy_decoding(self):
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        return unset or self.top_k == 1 or self.top_p == 0 or self.temperature == 0


@dataclass(slots=True, kw_only=True)
class DisaggregatedParams:
    request_type: str | None = None
    first_gen_tokens: list[int] | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    draft_tokens: list[int] | None = None
    multimodal_embedding_handles: list[Any] | None = None
    multimodal_hashes: list[list[int]] | None = None
    mrope_position_ids_handle: Any = None
    mrope_position_deltas_handle: Any = None

    def __post_init__(self):
        if self.request_type not in ("context_only", "generation_only", "context_and_generation"):
            raise ValueError(f"unknown request type {self.request_type}")
