# A decode worker: it reads a prompt's KV blocks from a prefill worker and streams the answer.
# The keys are in docs/configuration.md. A flag overrides the same key here.

# Room beside the streams for short prompts, and for recomputing after a failed read.
max_num_tokens: 1024
max_batch_size: 256
enable_chunked_prefill: true

kv_cache_config:
  enable_block_reuse: true  # blocks that it already holds are not read again

cache_transceiver_config:
  backend: DEFAULT  # NIXL where it is installed, else Ray's object store
