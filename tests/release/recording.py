"""Reads the recorded fixtures, and compares current responses with them."""

import json
import lzma
import math
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
BACKUP_PATH = FIXTURE_DIRECTORY / "database.dump"
RECORDING_PATH = FIXTURE_DIRECTORY / "recording.json.xz"
MAX_REPORTED_DIFFERENCES = 40


def find_wheel():
    """Return the path of the released connector's wheel."""
    [wheel_path] = FIXTURE_DIRECTORY.glob("*.whl")
    return wheel_path


def load_recording():
    """Return everything that `record.py` recorded."""
    return json.loads(lzma.decompress(RECORDING_PATH.read_bytes()))


def find_differences(expected, actual, path=""):
    """Yield a line for each JSON path at which `actual` lacks or changes a value of `expected`.

    Objects may have additional keys, and `...` in `expected` matches any value.
    """
    if expected is ...:
        return
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            key_path = f"{path} > {key}" if path else key
            if key in actual:
                yield from find_differences(value, actual[key], key_path)
            else:
                yield f"{key_path}: missing"
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield f"{path}: expected {len(expected)} items, got {len(actual)}"
            return
        for index, value in enumerate(expected):
            yield from find_differences(value, actual[index], f"{path}[{index}]")
    elif isinstance(expected, float) and type(actual) in (int, float):
        if not math.isclose(expected, actual, rel_tol=1e-9, abs_tol=1e-12):
            yield f"{path}: expected {expected}, got {actual}"
    elif expected != actual or isinstance(expected, bool) != isinstance(actual, bool):
        yield f"{path}: {describe_mismatch(repr(expected), repr(actual))}"


def describe_mismatch(expected_text, actual_text):
    """Return excerpts of both texts around the first character at which they differ."""
    pairs = enumerate(zip(expected_text, actual_text, strict=False))
    index = next((index for index, (expected, actual) in pairs if expected != actual), 0)
    start = max(index - 60, 0)
    return f"expected {expected_text[start:]:.160}, got {actual_text[start:]:.160}"


def assert_no_differences(differences):
    """Fail with the first of `differences`, one on each line, if there are any."""
    lines = list(differences)
    if lines:
        report = "\n".join(lines[:MAX_REPORTED_DIFFERENCES])
        raise AssertionError(f"{len(lines)} differences from the release:\n{report}")
