"""From an `Ask` to its events, whichever API it came through."""
