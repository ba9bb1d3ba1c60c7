"""`dynamo-mm verify`: holds a checkpoint, as the engine runs it, to transformers."""
