"""Datasets: immutable versions of examples, built from the log or imported from a file."""
