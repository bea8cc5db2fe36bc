"""Every use of another library's private names. Check this module when upgrading a library."""

from collections.abc import Callable
from typing import Any

from evalr.core import FunctionEvaluator


def get_wrapped_function(evaluator: FunctionEvaluator[Any, Any]) -> Callable[..., Any]:
    """Return the function that `evaluator` calls.

    Its annotations are the only record of the evaluator's input type, and evalr has no public
    accessor for it.
    """
    return evaluator._function
