"""Background work: jobs that callers submit and poll, the task queue and periodic tasks."""
