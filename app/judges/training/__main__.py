"""The child process of a training.

It receives `(settings, database_url, training_id)`, and replies with one `TrainingResult` or
`TrainingFailure`. Its own output is discarded, since DSPy prints and logs users' text.
"""

import asyncio
import os

from app.base.processes import ParentChannel

NICENESS = 10
"""Lowers the process's CPU priority below that of the API and the worker."""


def main() -> None:
    """Run the training that the parent requests, and send the parent its outcome."""
    os.nice(NICENESS)
    parent = ParentChannel()
    # Imported only now, so that the slow imports also run at the lower priority.
    from app.judges.training.trainer import run_trainer

    settings, database_url, training_id = parent.receive_message()
    parent.send_message(asyncio.run(run_trainer(settings, database_url, training_id)))


if __name__ == "__main__":
    main()
