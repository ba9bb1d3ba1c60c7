"""Suites: servers that the benchmark starts itself, with the workloads for each."""
