"""The adapter for pgqueuer, the task queue."""
