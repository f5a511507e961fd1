"""Pruning beside its baselines, at 320 px. Run `python -m benchmarks.pruning --help`."""
