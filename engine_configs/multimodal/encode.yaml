# An encode worker: it runs the vision tower and lends the embeddings to other workers.
# The keys are in docs/configuration.md. A flag overrides the same key here.

# Embeddings are kept by content, so an image that comes again is not encoded again.
embedding_cache_gb: 1

cache_transceiver_config:
  backend: DEFAULT  # NIXL where it is installed, else Ray's object store
