"""Guesses of an answer's next tokens, which a step checks at little cost."""
