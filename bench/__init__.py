"""Benchmarks of speed and memory. Each target is a ratio of two figures from the same run."""
