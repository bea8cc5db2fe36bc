"""Polling and synchronization across threads and event loops."""

import asyncio
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

POLL_INTERVAL_SECONDS = 0.05


async def wait_until(get_value, predicate=bool, *, timeout=90):
    """Poll `get_value` and return its first result that satisfies `predicate`.

    `get_value` may be synchronous or asynchronous. Fails the test after `timeout` seconds.
    """
    deadline = time.monotonic() + timeout
    while True:
        value = await resolve_awaitable(get_value())
        if predicate(value):
            return value
        assert time.monotonic() < deadline, (
            f"The predicate was still false after timeout={timeout} s. Last value: {value!r}"
        )
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


async def resolve_awaitable(value):
    """Return the result of `value` if it is awaitable, and otherwise `value` itself."""
    return await value if inspect.isawaitable(value) else value


def call_in_thread(function, *args):
    """Call `function` in a new thread and return its result, so it can run its own event loop."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *args).result()


class CrossThreadEvent(threading.Event):
    """An event that a test sets and that a stub awaits on another thread's event loop."""

    async def wait_async(self):
        """Wait until the event is set, without blocking the event loop."""
        while not self.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
