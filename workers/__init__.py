"""The processes that host an engine."""
