"""Forms that several of OpenAI's APIs have in common."""
