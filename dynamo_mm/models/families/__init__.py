"""One module per model family: its vision tower and its prompt side."""
