"""Notifications between processes, over Postgres's LISTEN and NOTIFY.

A notification has a topic and a key, and is only a hint that something changed. It may be lost, so
every subscriber also polls.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Generator
from contextlib import contextmanager, suppress
from uuid import uuid4

import asyncpg

from app.db.pool import CONNECT_TIMEOUT_SECONDS, DRIVER_ERRORS, Connection

logger = logging.getLogger(__name__)

CHANNEL = "evalr"
BATCH_DELAY_SECONDS = 0.01
RECONNECT_DELAY_SECONDS = 0.5


async def send_notification(conn: Connection, topic: str, key: object = "") -> None:
    """Notify the subscribers of `topic` when the connection's transaction commits."""
    await conn.execute("SELECT pg_notify($1, $2)", CHANNEL, f"{topic} {key}")


class Subscription:
    """Collects the keys that are notified on a topic, until they are taken."""

    def __init__(self, poll_interval: float) -> None:
        self._poll_interval = poll_interval
        self._keys: set[str] = set()
        self._notified = asyncio.Event()

    def add_key(self, key: str = "") -> None:
        """Record `key`, and wake the task that waits on this subscription."""
        self._keys.add(key)
        self._notified.set()

    async def wait_for_keys(self, timeout: float | None = None) -> set[str]:
        """Return the keys notified since the last call, or none once `timeout` seconds pass.

        `timeout` defaults to the poll interval.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(self._poll_interval if timeout is None else timeout):
                await self._notified.wait()
        self._notified.clear()
        keys, self._keys = self._keys, set()
        return keys


class Notifier:
    """A process's one listening connection, which also detects an unresponsive Postgres."""

    def __init__(self, url: str, *, poll_interval: float, response_timeout: float) -> None:
        self._url = url
        self._poll_interval = poll_interval
        self._response_timeout = response_timeout
        self._subscriptions = defaultdict[tuple[str, str | None], set[Subscription]](set)
        self._outbox = Subscription(poll_interval)
        self._channel_handlers: dict[str, Callable[[str], None]] = {CHANNEL: self._dispatch_payload}
        self.timeout_callbacks: list[Callable[[], None]] = []
        """Called when Postgres has not responded for `response_timeout` seconds."""
        self.is_shutting_down = False
        """Set when the process is stopping, so that long polls return at once."""

    def queue_notification(self, topic: str, key: object = "") -> None:
        """Send a notification shortly, in a batch, outside any transaction.

        Hot paths call this after their commit, since Postgres serializes commits that notify.
        """
        self._outbox.add_key(f"{topic} {key}")

    async def add_channel_handler(self, channel: str, handler: Callable[[str], None]) -> None:
        """Pass the payloads of another library's NOTIFY channel to `handler`.

        It returns once the channel is listened to, unless Postgres is unreachable.
        """
        self._channel_handlers[channel] = handler
        token = uuid4()
        with self.subscribe("listening", token) as subscription:
            self.queue_notification("listening", token)  # It is sent after the `LISTEN`.
            await subscription.wait_for_keys(CONNECT_TIMEOUT_SECONDS)

    @contextmanager
    def subscribe(self, topic: str, key: object = None) -> Generator[Subscription]:
        """Subscribe to one `key` of `topic`, or to all its keys, until the block exits."""
        subscription = Subscription(self._poll_interval)
        address = (topic, None if key is None else str(key))
        self._subscriptions[address].add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions[address].discard(subscription)
            if not self._subscriptions[address]:
                del self._subscriptions[address]

    async def poll_until[T](
        self,
        topic: str,
        key: object,
        read_state: Callable[[], Awaitable[T]],
        *,
        timeout: float,
        is_done: Callable[[T], object] = bool,
    ) -> T:
        """Call `read_state` on each notification and poll interval, until its result `is_done`.

        Returns the last result if `timeout` seconds pass first, or the process is stopping.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        with self.subscribe(topic, key) as subscription:
            while True:
                state = await read_state()
                remaining = deadline - loop.time()
                if is_done(state) or remaining <= 0 or self.is_shutting_down:
                    return state
                await subscription.wait_for_keys(min(self._poll_interval, remaining))

    async def maintain_connection(self) -> None:
        """Listen and send queued notifications until cancelled, reconnecting after failures."""
        is_unreachable = False
        while True:
            try:
                conn = await asyncpg.connect(self._url, timeout=CONNECT_TIMEOUT_SECONDS)
                if is_unreachable:
                    logger.info("The database is reachable again")
                is_unreachable = False
                try:
                    await self._serve_connection(conn)
                finally:
                    conn.terminate()
            except DRIVER_ERRORS as error:
                if not is_unreachable:
                    cause = type(error).__name__
                    logger.warning("The database is unreachable", extra={"cause": cause})
                is_unreachable = True
            await asyncio.sleep(RECONNECT_DELAY_SECONDS)

    async def _serve_connection(self, conn: asyncpg.Connection) -> None:
        """Listen on `conn` and send the queued notifications, until it fails or times out."""

        def handle_notification(_conn: object, _pid: int, channel: str, payload: object) -> None:
            self._channel_handlers[channel](str(payload))

        async def flush_payloads(payloads: set[str]) -> None:
            for channel in list(self._channel_handlers):
                await conn.add_listener(channel, handle_notification)
            await conn.execute(
                "SELECT pg_notify($1, payload) FROM unnest($2::text[]) AS payload",
                CHANNEL,
                payloads,
            )

        payloads: set[str] = set()
        while True:  # With no payloads, the round trip is a health check.
            await self._wait_for_response(asyncio.create_task(flush_payloads(payloads)))
            await asyncio.sleep(BATCH_DELAY_SECONDS)
            payloads = await self._outbox.wait_for_keys()

    async def _wait_for_response(self, round_trip: asyncio.Task[None]) -> None:
        """Await `round_trip`, or call the timeout callbacks and raise `TimeoutError`.

        It waits a second at a time, so a stall of this process counts as one second at most.
        """
        try:
            for _ in range(math.ceil(self._response_timeout)):
                await asyncio.wait([round_trip], timeout=1)
                if round_trip.done():
                    return round_trip.result()
        finally:
            round_trip.cancel()
        for callback in self.timeout_callbacks:
            callback()
        raise TimeoutError

    def _dispatch_payload(self, payload: str) -> None:
        """Pass the key of a `TOPIC KEY` payload to the subscribers of that key or whole topic."""
        topic, _, key = payload.partition(" ")
        for address in ((topic, key), (topic, None)):
            for subscription in self._subscriptions.get(address, ()):
                subscription.add_key(key)
