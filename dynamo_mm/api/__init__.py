"""The frontend: HTTP, keys, and one folder for each API that it speaks."""
