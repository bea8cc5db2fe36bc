"""Evaluation as an API for artifactr applications."""
