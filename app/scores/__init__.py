"""Feedback and verdicts as evalr's scores: listed, aggregated and mirrored."""
