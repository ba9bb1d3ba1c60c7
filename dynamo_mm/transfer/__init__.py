"""Moves KV blocks and embeddings between workers."""
