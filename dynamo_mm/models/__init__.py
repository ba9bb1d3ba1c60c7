"""One shared text decoder, and one small adapter per model family."""
