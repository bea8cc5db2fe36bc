"""Child processes that never outlive their parent.

`ChildProcess` and `ParentChannel` are the two ends of a Python child that exchanges messages with
its parent. `supervise_process` keeps a server, such as Postgres or the worker, running.
"""

import asyncio
import ctypes
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, NamedTuple, Self

logger = logging.getLogger(__name__)

STOP_TIMEOUT_SECONDS = 30

_PR_SET_PDEATHSIG = 1
_LENGTH_PREFIX_BYTES = 8


class ChildProcessExited(Exception):
    """The child process exited, or was killed, before it sent the next message."""


class _CrashReport(NamedTuple):
    """An exception's type and stack, without its message, which may quote users' text."""

    error: str
    stack: str


class ChildProcess:
    """The parent's end of a Python child. Messages are length-prefixed pickles, over pipes."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._writer, self._reader = process, process.stdin, process.stdout

    @classmethod
    async def start(cls, module: str) -> Self:
        """Run `module` as a program, which is killed if this process dies.

        Its standard error is discarded, since libraries quote users' text there.
        """
        process = await asyncio.create_subprocess_exec(
            *build_module_command(module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            **build_child_options(signal.SIGKILL),
        )
        return cls(process)

    @property
    def exit_code(self) -> int | None:
        """The exit status, negative for a signal, or `None` while the process runs."""
        return self._process.returncode

    def send_message(self, message: object) -> None:
        """Queue `message` for the child without blocking. If it has exited, do nothing."""
        if not self._writer.is_closing():
            self._writer.write(_encode_message(message))

    async def receive_message(self) -> Any:
        """Return the child's next message.

        Raises:
            ChildProcessExited: The child has exited, and `exit_code` is set.
        """
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_PREFIX_BYTES))
            message = pickle.loads(await self._reader.readexactly(length))
        except EOFError:
            raise ChildProcessExited(f"exit status {await self._process.wait()}") from None
        if isinstance(message, _CrashReport):
            logger.error("A child process failed", extra=message._asdict())
            await self.aclose()
            raise ChildProcessExited(message.error)
        return message

    def kill(self) -> None:
        """Kill the process, if it still runs."""
        with suppress(ProcessLookupError):
            self._process.kill()
        self._writer.close()

    async def aclose(self) -> None:
        """Kill the process, and wait until it has exited."""
        self.kill()
        await self._reader.read()  # Unread output would keep the pipe, and so `wait`, open.
        await self._process.wait()


class ParentChannel:
    """The child's end of a `ChildProcess`. It takes over standard output, so `print` is silent."""

    def __init__(self) -> None:
        # Not `sys.stdin`: a thread that is blocked on that stream aborts the interpreter's exit.
        self._reader = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
        self._writer = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.excepthook = self._report_crash

    def send_message(self, message: object) -> None:
        """Write `message` to the parent."""
        self._writer.write(_encode_message(message))
        self._writer.flush()

    def receive_message(self) -> Any:
        """Block until the parent's next message, or raise `EOFError` if it closed the pipe."""
        length = int.from_bytes(self._reader.read(_LENGTH_PREFIX_BYTES))
        return pickle.loads(self._reader.read(length))

    def _report_crash(
        self, error_type: type[BaseException], _error: BaseException, stack: TracebackType | None
    ) -> None:
        """Send an uncaught exception to the parent, which logs it."""
        self.send_message(_CrashReport(error_type.__name__, "".join(traceback.format_tb(stack))))


def _encode_message(message: object) -> bytes:
    """Pickle `message`, and prefix it with its length in bytes."""
    data = pickle.dumps(message)
    return len(data).to_bytes(_LENGTH_PREFIX_BYTES) + data


def build_module_command(module: str, *arguments: str) -> list[str]:
    """Return the command line that runs `module` with this interpreter."""
    # -P: the working directory may have an unrelated `app` package.
    return [sys.executable, "-P", "-m", module, *arguments]


def build_child_options(death_signal: signal.Signals) -> dict[str, Any]:
    """Return `Popen` options that send the child `death_signal` when the calling thread exits.

    The child gets its own session, so Ctrl-C reaches only the parent, which stops its children in
    order.
    """
    if sys.platform != "linux":
        return {"start_new_session": True}
    prctl = ctypes.CDLL(None).prctl
    return {
        "start_new_session": True,
        "preexec_fn": lambda: prctl(_PR_SET_PDEATHSIG, int(death_signal)),
    }


@contextmanager
def supervise_process(
    name: str, start_process: Callable[[], subprocess.Popen[Any]], stop_signal: signal.Signals
) -> Generator[subprocess.Popen[Any]]:
    """Run a process until the block exits, restarting it if it dies. Yield the first process."""
    process = start_process()
    stop_requested, stopped = threading.Event(), threading.Event()

    def monitor_process() -> None:
        nonlocal process
        while not stop_requested.wait(0.5):
            if process.poll() is not None:
                logger.error("%s exited with status %s; restarting it", name, process.returncode)
                try:
                    process = start_process()
                except OSError as error:
                    logger.error("%s could not be started: %s", name, error.strerror)
        process.send_signal(stop_signal)
        try:
            process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
        stopped.set()

    try:
        threading.Thread(target=monitor_process, name=name, daemon=True).start()
        yield process
    finally:
        stop_requested.set()
        stopped.wait(STOP_TIMEOUT_SECONDS + 1)
