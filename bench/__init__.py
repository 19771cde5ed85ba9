"""Benchmarks. Each is a command: `python -m bench.NAME --help`."""
