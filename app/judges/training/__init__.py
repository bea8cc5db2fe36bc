"""Trainings: each fits a new version of a judge to people's labels, in a child process."""
