"""Models that give a vector or a score in place of tokens."""
