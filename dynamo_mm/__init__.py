"""Multimodal LLM serving with separate encode, prefill and decode workers."""
