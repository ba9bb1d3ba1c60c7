"""Readers of quantized checkpoints, which turn a layer's stored tensors into a `Weight`."""
