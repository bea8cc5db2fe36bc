"""Health probes, the status of workers and followers, and their metrics."""
