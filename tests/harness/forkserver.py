"""Starts the service's processes by forking a process that has already imported its modules.

A new interpreter spends seconds of CPU time on imports. Each forked process still has its own
environment, since `app` reads none at import time. tests/cli covers a start in a new interpreter.
"""

import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading

_PRELOAD_MODULE = "tests.harness.preload"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([_PRELOAD_MODULE])


class ForkedProcess:
    """A process that runs `evalr-server` with `args`. Its methods match those of `Popen`."""

    def __init__(self, args, env, log_path):
        self._process = _CONTEXT.Process(target=_run_command, args=(args, env, str(log_path)))
        self._process.start()
        self.args, self.pid = args, self._process.pid

    def poll(self):
        """Return the exit status, or `None` if the process is running."""
        return self._process.exitcode

    def wait(self, timeout=None):
        """Wait for the process to exit and return its status, or raise `TimeoutExpired`."""
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def terminate(self):
        """Send SIGTERM."""
        self._process.terminate()

    def kill(self):
        """Send SIGKILL."""
        self._process.kill()


def _run_command(args, env, log_path):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    # The fork server suppresses an `ImportError` in this module, so raise it here, into the log.
    importlib.import_module(_PRELOAD_MODULE)
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    sys.argv[1:] = args
    runpy.run_module("app", run_name="__main__")


def _terminate_with_parent():
    multiprocessing.parent_process().join()
    os.kill(os.getpid(), signal.SIGTERM)
