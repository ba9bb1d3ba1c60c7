"""Shows a GGUF file as a model's folder, so that families do not know which they were given."""
