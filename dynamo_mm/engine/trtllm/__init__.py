"""The `Engine` interface on the `LLM` API of TensorRT-LLM 1.2."""
