"""The baseline for `bench.ingest`: a FastAPI route that only inserts the same rows."""

import json
import os
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from datetime import datetime

import asyncpg
from fastapi import FastAPI, Request


@asynccontextmanager
async def open_pool(_app: FastAPI) -> AsyncGenerator[dict[str, asyncpg.Pool]]:
    """Create the table `bare`, and provide a connection pool for the application's lifespan."""
    async with asyncpg.create_pool(os.environ["EVALR_DATABASE_URL"]) as pool:
        await pool.execute("CREATE TABLE IF NOT EXISTS bare (LIKE envelopes INCLUDING ALL)")
        yield {"pool": pool}


app = FastAPI(lifespan=open_pool)


@app.post("/{workspace_key}")
async def insert_envelopes(workspace_key: int, request: Request) -> dict[str, int]:
    """Insert the envelopes of a JSON array or a webhook, without authentication or validation."""
    body = await request.json()
    envelopes = body if isinstance(body, list) else body["envelopes"]
    rows = [
        (
            envelope["seq"],
            datetime.fromisoformat(envelope["ts"]),
            envelope["id"],
            envelope["event"]["type"],
            envelope["actor"]["kind"],
            envelope["thread_id"],
            envelope["run_id"],
            json.dumps(envelope),
        )
        for envelope in envelopes
    ]
    columns = zip(*rows, strict=True)
    await request.state.pool.execute(
        """INSERT INTO bare (workspace, seq, ts, id, type, role, thread_id, run_id, body)
           SELECT $1, * FROM unnest($2::bigint[], $3::timestamptz[], $4::text[], $5::text[],
                                    $6::text[], $7::text[], $8::text[], $9::json[])""",
        workspace_key,
        *columns,
    )
    return {"accepted": len(rows)}
