"""Postgres: the pool, statements, pagination, locks, notifications and the embedded server."""
