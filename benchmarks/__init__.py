"""Benchmarks of speed, memory and quality, in comparison with optional third-party libraries."""
