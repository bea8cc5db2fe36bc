"""The scopes of an API key. The command line imports them without the database layer."""

from typing import Literal

Scope = Literal["ingest", "read", "review", "admin"]
