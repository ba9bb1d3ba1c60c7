"""A stand-in for TensorRT-LLM 1.2.1 that runs transformers on a CPU.

It refuses what the real library refuses and keeps its traps: it reuses KV by token ids, media
hashes and salt alone, its default sampler ignores penalties, and the other one drops `end_id`.
"""

from tensorrt_llm.llm import LLM
from tensorrt_llm.llmapi import SamplingParams

__all__ = ["LLM", "SamplingParams"]
