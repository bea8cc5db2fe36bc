"""Retry policies, periodic tasks and notifications."""

import asyncio
import time

import pytest

from app.base.concurrency import run_in_background
from app.base.errors import Unavailable
from app.base.retries import RetryPolicy
from app.jobs.periodic import PeriodicTask, run_periodically
from app.service import open_service
from app.settings import Settings
from tests.harness.concurrency import wait_until


class FailingOperation:
    """Raises each of `errors` in turn, then returns the number of calls."""

    def __init__(self, *errors):
        self.errors, self.call_count = list(errors), 0

    def call_blocking(self):
        self.call_count += 1
        if self.errors:
            raise self.errors.pop(0)
        return self.call_count

    async def call(self, *_):
        return self.call_blocking()


def build_policy(**options):
    return RetryPolicy(
        is_retryable=lambda error: isinstance(error, OSError),
        initial_delay_seconds=0.001,
        max_delay_seconds=0.002,
        **options,
    )


async def test_retryable_errors_are_retried_until_success():
    assert await build_policy().call(FailingOperation(OSError(), OSError()).call) == 3
    assert build_policy().call_blocking(FailingOperation(OSError()).call_blocking) == 2


@pytest.mark.parametrize(
    ("options", "errors", "call_count"),
    [
        ({}, [OSError(), KeyError("last")], 2),
        ({"max_attempts": 2}, [OSError(), OSError("last"), OSError()], 2),
        ({"timeout_seconds": 60, "get_retry_after": lambda _: 61}, [OSError("last")], 1),
    ],
    ids=["permanent error", "max_attempts", "timeout"],
)
async def test_last_error_is_raised_when_the_policy_gives_up(options, errors, call_count):
    operation = FailingOperation(*errors)
    with pytest.raises((OSError, KeyError), match="last"):
        await build_policy(**options).call(operation.call)
    assert operation.call_count == call_count


async def test_retry_after_overrides_a_shorter_backoff():
    start_time = time.monotonic()
    await build_policy(get_retry_after=lambda _: 0.1).call(FailingOperation(OSError()).call)
    assert time.monotonic() - start_time >= 0.1


async def test_periodic_task_runs_again_after_failures_and_logs_all_but_outages(service, caplog):
    operation = FailingOperation(Unavailable("An outage."), KeyError())
    task = PeriodicTask("example", operation.call, poll_intervals=10**6)
    async with run_in_background(run_periodically(service, task)):
        await wait_until(lambda: operation.call_count > 3)  # A truthy result repeats at once.
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


async def test_notification_wakes_a_periodic_task(service):
    runs = asyncio.Queue()
    task = PeriodicTask("example", runs.put, poll_intervals=10**6, wake_topic="changed")
    async with run_in_background(run_periodically(service, task)), asyncio.timeout(60):
        await runs.get()
        await asyncio.sleep(0.2)
        assert runs.empty()
        service.notifier.queue_notification("changed")
        await runs.get()


async def test_channel_handler_receives_a_notification_sent_right_after_it_is_added(database_url):
    payloads = asyncio.Queue()
    async with open_service(Settings(poll_interval=4), database_url) as service:
        for channel in ("first", "second"):
            await service.notifier.add_channel_handler(channel, payloads.put_nowait)
            async with service.db.connection() as conn:
                await conn.execute("SELECT pg_notify($1, $1)", channel)
            assert await asyncio.wait_for(payloads.get(), 30) == channel
