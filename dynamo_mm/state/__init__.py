"""What outlives a process: one SQLite database, with large bytes in files beside it."""
