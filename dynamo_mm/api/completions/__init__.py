"""OpenAI's plain completions."""
