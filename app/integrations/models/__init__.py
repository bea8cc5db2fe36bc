"""Requests to the providers of language models and decision models, and their prices."""
