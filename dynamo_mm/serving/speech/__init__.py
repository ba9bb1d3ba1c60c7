"""From a recording to its transcript, for models that only transcribe."""
