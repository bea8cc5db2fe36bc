"""The pool of CEL child processes."""

import asyncio

import psutil
import pytest

from app.base.processes import ChildProcess, ChildProcessExited
from app.cel import expressions
from app.cel.expressions import ExpressionFailed
from tests.harness.concurrency import wait_until

SLOW_SOURCE = "numbers.all(a, numbers.all(b, numbers.all(c, text.size() > a + b + c - 1000000)))"
SLOW_VALUES = {"numbers": list(range(20)), "text": "é" * 1_000_000}


def list_cel_processes():
    return [
        process
        for process in psutil.Process().children()
        if process.status() != psutil.STATUS_ZOMBIE and "app.cel.runner" in process.cmdline()
    ]


async def compile_slow_and_fast(cel):
    slow = await cel.compile_expression(SLOW_SOURCE, SLOW_VALUES, field="slow")
    return slow, await cel.compile_expression("number + 1", ["number"], field="fast")


async def test_expression_over_the_cpu_limit_fails_without_blocking_the_event_loop(service):
    slow, fast = await compile_slow_and_fast(service.cel)
    evaluation, iteration_count = asyncio.create_task(slow.evaluate(SLOW_VALUES)), 0
    while not evaluation.done():
        iteration_count += 1
        await asyncio.sleep(0.01)

    with pytest.raises(ExpressionFailed, match="needs more than 1 s"):
        evaluation.result()
    assert iteration_count > 10
    assert await fast.evaluate({"number": 1}) == 2


async def test_cancellation_kills_the_process_and_later_results_are_correct(service):
    slow, fast = await compile_slow_and_fast(service.cel)
    [process] = list_cel_processes()

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(slow.evaluate(SLOW_VALUES), 0.05)

    await wait_until(lambda: not process.is_running())
    results = await asyncio.gather(*(fast.evaluate({"number": index}) for index in range(3)))
    assert results == [1, 2, 3]


async def test_process_that_died_while_idle_is_replaced(service):
    _, fast = await compile_slow_and_fast(service.cel)
    [process] = list_cel_processes()
    process.kill()
    await wait_until(lambda: not process.is_running())
    await asyncio.sleep(0.05)
    assert await fast.evaluate({"number": 1}) == 2


async def test_idle_process_exits(service, monkeypatch):
    monkeypatch.setattr(expressions, "IDLE_TIMEOUT_SECONDS", 0.1)
    await service.cel.compile_expression("1", [], field="constant")
    assert len(list_cel_processes()) == 1
    await wait_until(lambda: not list_cel_processes())


async def test_uncaught_exception_in_a_child_is_logged_without_its_message(caplog):
    child = await ChildProcess.start("app.cel.runner")
    child.send_message(["too few", "values"])

    with pytest.raises(ChildProcessExited, match="ValueError"):
        await child.receive_message()

    [record] = caplog.records
    assert (record.error, "serve_requests" in record.stack) == ("ValueError", True)
    assert "unpack" not in str(vars(record))
    assert child.exit_code is not None
