"""Compiles and evaluates CEL, the only callers' logic that the service runs. CEL has no I/O."""

import asyncio
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from app.base.errors import InvalidRequest
from app.base.processes import ChildProcess, ChildProcessExited
from app.cel import runner

MAX_SOURCE_LENGTH = 10_000
MAX_PROCESSES = min(32, (os.process_cpu_count() or 1) + 4)
"""More than there are cores, so that a few slow expressions do not block all others."""

IDLE_TIMEOUT_SECONDS = 60

_STATUS_DECORATION = re.compile(r"^(?:[A-Z_]+: )+(?:<input>:)?| \[[A-Z_]+\]$")
_LIMIT_EXCEEDED_MESSAGE = (
    f"it needs more than {runner.MAX_CPU_SECONDS} s or {runner.MAX_MEMORY_BYTES >> 20} MB; "
    "make it simpler"
)


class ExpressionFailed(Exception):
    """A valid expression has no value for some data, for example because a key is missing."""


@dataclass(frozen=True)
class Expression:
    """A compiled expression over named JSON values."""

    runtime: CelRuntime
    source: str
    declared_variables: tuple[str, ...]
    result_type: str
    """The static type of the result, such as `BOOL`, or `DYN` if it is unknown."""

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables that the source mentions. Callers need not compute the others."""
        return tuple(name for name in self.declared_variables if name in self.source)

    async def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Return the expression's JSON value for `values`, or raise `ExpressionFailed`."""
        used_values = {name: values[name] for name in self.variables if name in values}
        return await self.runtime.run_in_child(self.source, self.declared_variables, used_values)

    async def matches(self, values: Mapping[str, Any]) -> bool:
        """Evaluate the expression as a filter. A non-boolean value raises `ExpressionFailed`."""
        result = await self.evaluate(values)
        if not isinstance(result, bool):
            raise ExpressionFailed(f"a filter must give true or false, not {type(result).__name__}")
        return result


class CelRuntime:
    """A pool of CEL processes. Each runs one request at a time, and exits when it has been idle."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(MAX_PROCESSES)
        self._idle_timers: dict[ChildProcess, asyncio.TimerHandle] = {}
        self._result_types = LRUCache[tuple[str, tuple[str, ...]], str](maxsize=1024)

    async def compile_expression(
        self, source: str, variables: Iterable[str], *, field: str
    ) -> Expression:
        """Compile `source` over `variables`, or raise `InvalidRequest` for `field`."""
        if len(source) > MAX_SOURCE_LENGTH:
            raise InvalidRequest.for_field(field, f"is longer than {MAX_SOURCE_LENGTH} characters")
        variables = tuple(variables)
        result_type = self._result_types.get((source, variables))
        if result_type is None:
            try:
                result_type = await self.run_in_child(source, variables, None)
            except ExpressionFailed as error:
                cause = _STATUS_DECORATION.sub("", str(error).partition("\n")[0])
                if "undeclared" in cause:
                    cause += f"; the variables are {', '.join(variables)}"
                raise InvalidRequest.for_field(field, f"is not valid CEL: {cause}") from None
            self._result_types[source, variables] = result_type
        return Expression(self, source, variables, result_type)

    async def compile_filter(
        self, source: str, variables: Iterable[str], *, field: str = "filter"
    ) -> Expression:
        """Compile an expression that must be boolean, or raise `InvalidRequest` for `field`."""
        expression = await self.compile_expression(source, variables, field=field)
        if expression.result_type not in ("BOOL", "DYN"):
            message = f"must give true or false, not {expression.result_type.lower()}"
            raise InvalidRequest.for_field(field, message)
        return expression

    async def run_in_child(
        self, source: str, variables: tuple[str, ...], values: dict[str, Any] | None
    ) -> Any:
        """Evaluate `source` on `values` in a free CEL process, or raise `ExpressionFailed`.

        If `values` is `None`, it only compiles `source`, and returns the name of its result type.
        Cancelling the call kills the process.
        """
        async with self._slots:
            child = self._take_idle_child() or await ChildProcess.start(runner.__name__)
            try:
                child.send_message((source, variables, values))
                succeeded, result = await child.receive_message()
            except ChildProcessExited:
                raise ExpressionFailed(_LIMIT_EXCEEDED_MESSAGE) from None
            except BaseException:
                child.kill()
                raise
            loop = asyncio.get_running_loop()
            self._idle_timers[child] = loop.call_later(
                IDLE_TIMEOUT_SECONDS, self._evict_child, child
            )
        if not succeeded:
            raise ExpressionFailed(_STATUS_DECORATION.sub("", result))
        return result

    async def aclose(self) -> None:
        """Stop the idle processes."""
        while child := self._take_idle_child():
            await child.aclose()

    def _take_idle_child(self) -> ChildProcess | None:
        """Take the most recently used process, so that surplus ones reach their idle timeout."""
        while self._idle_timers:
            child, timer = self._idle_timers.popitem()
            timer.cancel()
            if child.exit_code is None:
                return child
        return None

    def _evict_child(self, child: ChildProcess) -> None:
        """Kill a CEL process whose idle timeout has expired, and remove it from the pool."""
        del self._idle_timers[child]
        child.kill()
