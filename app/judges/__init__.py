"""Judges: evalr's evaluators as versioned resources, which can be measured and trained."""
