"""Adapters for models, endpoints, Langfuse and libraries, including their private names."""
