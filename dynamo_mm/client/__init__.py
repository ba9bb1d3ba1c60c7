"""The Python API and batch files."""
