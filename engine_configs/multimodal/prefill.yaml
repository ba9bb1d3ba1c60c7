# A prefill worker: it computes prompts and lends their KV blocks to a decode worker.
# The keys are in docs/configuration.md. A flag overrides the same key here.

# No stream waits on this worker's steps, so they can be long.
max_num_tokens: 4096
max_batch_size: 64
enable_chunked_prefill: true

kv_cache_config:
  enable_block_reuse: true

cache_transceiver_config:
  backend: DEFAULT  # NIXL where it is installed, else Ray's object store
