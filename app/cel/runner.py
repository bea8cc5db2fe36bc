"""The child process that runs CEL, whose runtime has no limits on memory or time.

It receives `(source, variables, values)` and replies `(succeeded, value or error message)`. If
`values` is `None`, it only compiles, and the value is the name of the result's type. Exceeding a
limit kills it.
"""

import math
import pickle
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import to_jsonable_python

from app.base.processes import ParentChannel

MAX_CPU_SECONDS = 1
"""CPU time, not wall time, so that the machine's load never changes a result."""

MAX_MEMORY_BYTES = 1024 * 1024 * 1024
MAX_VALUE_BYTES = 16 * 1024 * 1024


def serve_requests(parent: ParentChannel) -> None:
    """Answer the parent's requests one at a time, until it closes the pipe."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    _get_environment(())  # Loading the runtime must not count toward an expression's time.
    while True:
        source, variables, values = parent.receive_message()
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # SIGPROF kills the process.
        reply = _run_expression(source, variables, values)
        if len(pickle.dumps(reply)) > MAX_VALUE_BYTES:
            reply = False, f"its value is over {MAX_VALUE_BYTES >> 20} MB"
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send_message(reply)


def _run_expression(source: str, variables: tuple[str, ...], values: Any) -> tuple[bool, Any]:
    """Evaluate `source` on `values`, and return `(True, value)` or `(False, error message)`.

    If `values` is `None`, it only compiles `source`, and the value is its result type's name.
    """
    try:
        program = _compile_program(source, variables)
        if values is None:
            return True, program.return_type().name()
        result = program.eval(data=values)
        if result.type().name() == "ERROR":
            raise RuntimeError(result.plain_value())
        return True, _normalize_value(to_jsonable_python(result.plain_value()))
    except (RuntimeError, ValueError, TypeError, OverflowError) as error:
        return False, _normalize_value(str(error)[:1000])


def _normalize_value(value: Any) -> Any:
    """Sort the keys and replace the NULs in a JSON value. Raise `ValueError` if it is not finite.

    CEL returns a map's keys in arbitrary order.
    """
    match value:
        case dict():
            return {_normalize_value(key): _normalize_value(value[key]) for key in sorted(value)}
        case list():
            return [_normalize_value(item) for item in value]
        case str():
            return value.replace("\x00", "\ufffd")
        case float() if not math.isfinite(value):
            raise ValueError(f"{value} is not a finite number")
        case _:
            return value


@lru_cache(maxsize=1024)
def _compile_program(source: str, variables: tuple[str, ...]) -> Any:
    return _get_environment(variables).compile(source)


@lru_cache(maxsize=64)
def _get_environment(variables: tuple[str, ...]) -> Any:
    """Return the cached CEL environment that declares `variables` and the CEL extensions."""
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_lists, ext_math, ext_optional, ext_strings

    extensions = [
        ext_bindings.ExtBindings(),
        ext_lists.ExtLists(),
        ext_math.ExtMath(),
        ext_optional.ExtOptional(),
        ext_strings.ExtStrings(),
    ]
    return cel.NewEnv(variables=dict.fromkeys(variables, cel.Type.DYN), extensions=extensions)


if __name__ == "__main__":
    with suppress(EOFError):
        serve_requests(ParentChannel())
