"""The KV cache: its size, its blocks and their exchange between workers."""
