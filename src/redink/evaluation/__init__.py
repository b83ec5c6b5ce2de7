"""Benchmarks, pass@k and intervals."""
