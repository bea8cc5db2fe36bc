"""Erases threads, workspaces and tenants, and resets and rebuilds workspaces, across features."""
