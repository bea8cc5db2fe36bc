"""Measurements: a judge's verdicts on a dataset, compared with people's labels."""
