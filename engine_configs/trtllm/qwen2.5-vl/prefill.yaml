# A prefill worker for Qwen2.5-VL, on one GPU.
# The keys are arguments of TensorRT-LLM's LLM class: see docs/tensorrt-llm.md.

max_batch_size: 16
max_seq_len: 32768
max_num_tokens: 8192
enable_chunked_prefill: true

kv_cache_config:
  free_gpu_memory_fraction: 0.6  # the vision tower needs much of the rest

cache_transceiver_config:
  backend: DEFAULT
  max_tokens_in_buffer: 32768  # a longer prompt is computed by its decode worker
