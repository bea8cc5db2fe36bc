"""Computes evalr's `share_changed`, a few hundred times faster and with bounded cost.

In the worst case, comparing two texts takes time proportional to the product of their lengths. The
limits count characters and steps, not seconds, so every machine measures the same texts.
"""

from difflib import Match, SequenceMatcher
from typing import override

import difflib_fast

MAX_TEXT_LENGTH = 1_000_000
"""The limit on the characters of one version."""

MAX_PASSAGE_LENGTH = 100_000
"""The limit on the characters of the changed lines, if they are one passage on each side."""

MAX_REPETITIVE_PASSAGE_LENGTH = 10_000
"""The lower limit for a passage that repeats a few characters many times."""

MAX_ALIGNMENT_STEPS = 20_000_000
"""The limit on the pairs of equal lines that are tried while aligning the two texts."""

_CHUNK_LENGTH = 16
_MAX_CHUNK_REPETITIONS = 50


class _StepLimitExceeded(Exception):
    pass


class _BoundedLineMatcher(SequenceMatcher[str]):
    """A `SequenceMatcher` of lines that raises before it would exceed `MAX_ALIGNMENT_STEPS`."""

    a: list[str]
    b2j: dict[str, list[int]]
    step_count = 0

    @override
    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        """Count the search's steps and run it, or raise `_StepLimitExceeded` if over the limit."""
        self.step_count += sum(1 + len(self.b2j.get(line, ())) for line in self.a[alo:ahi])
        if self.step_count > MAX_ALIGNMENT_STEPS:
            raise _StepLimitExceeded
        return super().find_longest_match(alo, ahi, blo, bhi)


def compute_share_changed(before: str, after: str) -> float | None:
    """Return the share of the text that changed, from 0 to 1, or `None` if a limit is exceeded."""
    if max(len(before), len(after)) > MAX_TEXT_LENGTH:
        return None
    if before == after:
        return 0.0
    old_lines, new_lines = before.splitlines(keepends=True), after.splitlines(keepends=True)
    try:
        opcodes = _BoundedLineMatcher(None, old_lines, new_lines, autojunk=False).get_opcodes()
    except _StepLimitExceeded:
        return None
    unchanged_length = 0
    passages: list[tuple[str, str]] = []
    for tag, old_start, old_end, new_start, new_end in opcodes:
        old_passage = "".join(old_lines[old_start:old_end])
        if tag == "equal":
            unchanged_length += len(old_passage)
        elif tag == "replace":
            passages.append((old_passage, "".join(new_lines[new_start:new_end])))
    if sum(_estimate_cost(old, new) for old, new in passages) > 1:
        return None
    # Called with a list, `ratio` releases the GIL.
    for (old, new), ratio in zip(passages, difflib_fast.ratio(passages), strict=True):
        unchanged_length += round(ratio * (len(old) + len(new)) / 2)
    return 1.0 - 2 * unchanged_length / (len(before) + len(after))


def _estimate_cost(before: str, after: str) -> float:
    """Return the cost of comparing two passages, as a fraction of the limit."""
    is_repetitive = _is_repetitive(before) or _is_repetitive(after)
    max_length = MAX_REPETITIVE_PASSAGE_LENGTH if is_repetitive else MAX_PASSAGE_LENGTH
    return len(before) * len(after) / max_length**2


def _is_repetitive(text: str) -> bool:
    """Return whether the chunks of `text` repeat over `_MAX_CHUNK_REPETITIONS` times on average."""
    starts = range(0, len(text), _CHUNK_LENGTH)
    distinct_chunks = {text[start : start + _CHUNK_LENGTH] for start in starts}
    return _MAX_CHUNK_REPETITIONS * len(distinct_chunks) < len(starts)
