"""Runs an architecture that has no family through its class in transformers."""
