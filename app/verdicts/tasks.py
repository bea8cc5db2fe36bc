"""The periodic task that keeps write-back states in step with connectors' check-ins."""

from app.jobs.periodic import PeriodicTask
from app.verdicts.write_back import update_write_back_states

PERIODIC_TASKS = [
    PeriodicTask("update write-back states", update_write_back_states, poll_intervals=2)
]
