"""Experiments: turns replayed against a candidate, judged, and compared with a baseline."""
