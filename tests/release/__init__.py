"""Compatibility with the released version. `record.py` explains the fixtures."""
