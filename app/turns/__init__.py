"""Turns, each with its feedback, its verdicts and every rule's outcome."""
