"""Drop-off, rewrites and completion, equal to evalr's for any window and threshold.

A follower maintains one row per thread and one per draft (a text that an agent wrote), with
everything that any window needs. A request only aggregates those rows.
"""
