"""Checks for the external programs that some tests need."""

import os
import shutil

import pytest


def require_program(name):
    """Return the path of the program `name`.

    If it is missing, skip the test, or fail it when the variable `CI` is set.
    """
    path = shutil.which(name)
    if path is None:
        message = f"The program `{name}` is not on PATH. Install it to run this test."
        if "CI" in os.environ:
            pytest.fail(f"{message} Tests are not skipped when CI is set.", pytrace=False)
        pytest.skip(message)
    return path
