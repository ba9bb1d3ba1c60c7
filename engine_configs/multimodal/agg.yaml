# An aggregated worker: it encodes, prefills and decodes. The keys are in docs/configuration.md.
# A flag overrides the same key here.

# An upper bound. While answers are streaming, steps are cut to meet token_gap_target_ms.
max_num_tokens: 2048
max_batch_size: 256
enable_chunked_prefill: true

kv_cache_config:
  enable_block_reuse: true
  # The pool is sized from free memory. To set it:
  # max_tokens: 65536
  # free_gpu_memory_fraction: 0.8
