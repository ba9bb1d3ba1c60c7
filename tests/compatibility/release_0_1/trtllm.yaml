# A decode worker for Llama 4, on eight GPUs. It computes some prompts too.
# The keys are arguments of TensorRT-LLM's LLM class: see docs/tensorrt-llm.md.

tensor_parallel_size: 8
moe_expert_parallel_size: 1
max_batch_size: 16
max_seq_len: 16384
# TensorRT-LLM cannot divide this model's prompts, so one step must hold the longest.
max_num_tokens: 16384

kv_cache_config:
  free_gpu_memory_fraction: 0.3  # the vision tower needs much of the rest

cache_transceiver_config:
  backend: DEFAULT
  max_tokens_in_buffer: 16384  # a longer prompt is computed by its decode worker
