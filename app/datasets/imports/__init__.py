"""Imports a dataset version from an uploaded CSV, JSON or JSON Lines file."""
