"""Answers a file of requests in OpenAI's batch format, or one question about each file."""
