"""A minimal HTTP load generator, cheap enough to share two cores with the service."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator

from bench.harness import JsonObject

WEBHOOK_PATH = "/webhooks/turn-ended"


def build_webhook_bodies(log: Iterable[JsonObject], workspace_id: str = "w") -> Iterator[bytes]:
    """Yield a webhook for each `run_ended` in `log`, with the envelopes since the previous one."""
    unsent_envelopes: list[JsonObject] = []
    for envelope in log:
        unsent_envelopes.append(envelope | {"workspace_id": workspace_id})
        if envelope["event"]["type"] == "run_ended":
            webhook = {
                "workspace_id": workspace_id,
                "thread_id": envelope["thread_id"],
                "run_id": envelope["run_id"],
                "outcome": envelope["event"]["status"],
                "envelopes": unsent_envelopes,
                "labels": {"release": str(envelope["seq"] // 20_000)},
            }
            yield json.dumps(webhook).encode()
            unsent_envelopes = []


async def post_bodies(
    port: int, path: str, api_key: str, bodies: Iterable[bytes], *, delay_seconds: float = 0
) -> list[float]:
    """Post `bodies` sequentially on one loopback connection, and return each latency in seconds.

    It sleeps for `delay_seconds` after each response.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    latencies = []
    for body in bodies:
        start_time = time.perf_counter()
        writer.write(
            f"POST {path} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {api_key}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            + body
        )
        response_head = await reader.readuntil(b"\r\n\r\n")
        content_length = int(response_head.split(b"content-length:")[1].split()[0])
        response_body = await reader.readexactly(content_length)
        assert response_head.startswith(b"HTTP/1.1 20"), response_body
        latencies.append(time.perf_counter() - start_time)
        if delay_seconds:
            await asyncio.sleep(delay_seconds)
    writer.close()
    return latencies
