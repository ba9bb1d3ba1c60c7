"""LoRA adapters: reading PEFT's files, and applying many of them to one set of weights."""
