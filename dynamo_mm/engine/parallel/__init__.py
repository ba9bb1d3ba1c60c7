"""Tensor parallelism. Rank 0 runs the engine, and the other ranks repeat its steps."""
