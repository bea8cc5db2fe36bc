"""Exports the status as OpenTelemetry metrics. The API does, since a stalled worker could not."""

from opentelemetry import metrics

from app.integrations.opentelemetry import is_signal_exported
from app.jobs.periodic import PeriodicTask, run_periodically
from app.service import Service
from app.status.queries import get_readiness, list_follower_lags


async def report_metrics(service: Service) -> None:
    """Update the status gauges periodically until cancelled, if metrics are exported."""
    if not is_signal_exported("METRICS"):
        return
    meter = metrics.get_meter("evalr-server")
    live_workers = meter.create_gauge("evalr.workers.alive", "{worker}")
    heartbeat_age = meter.create_gauge(
        "evalr.workers.heartbeat_age", "s", "Of the latest heartbeat"
    )
    queue_age = meter.create_gauge("evalr.queue.oldest_age", "s")
    follower_lag = meter.create_gauge("evalr.follower.lag", "{envelope}")

    async def update_gauges(service: Service) -> None:
        async with service.db.connection() as conn:
            readiness = await get_readiness(conn)
            lags = await list_follower_lags(conn, None)
        live_workers.set(sum(worker.alive for worker in readiness.workers))
        if readiness.workers:
            heartbeat_age.set(min(worker.heartbeat_age for worker in readiness.workers))
        queue_age.set(readiness.oldest_queued_age or 0)
        for lag in lags:
            follower_lag.set(lag.envelopes, {"follower": lag.name})

    await run_periodically(service, PeriodicTask("metrics", update_gauges, poll_intervals=10))
