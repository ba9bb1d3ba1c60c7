"""OpenAI's Responses, stored and in the background."""
