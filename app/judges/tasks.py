"""The jobs that measure and train judges."""

from app.jobs.runner import JobKind
from app.judges.measurements.queries import MEASUREMENTS
from app.judges.measurements.runner import run_measurement
from app.judges.training.queries import TRAININGS
from app.judges.training.runner import run_training

JOB_KINDS = [JobKind(MEASUREMENTS.kind, run_measurement), JobKind(TRAININGS.kind, run_training)]
