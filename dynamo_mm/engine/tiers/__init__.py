"""Where KV and embeddings are found when a worker's own pools lack them."""
