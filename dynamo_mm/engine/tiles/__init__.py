"""From tiles to the embeddings that a prompt needs."""
