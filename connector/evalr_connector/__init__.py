"""Connects an artifactr application to evalr-server.

Public names are imported on first use, so that importing `evalr_connector.protocol` loads only
Pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalr_connector.connector import Connector
    from evalr_connector.judges import Judge
    from evalr_connector.replays import Candidate, replay
    from evalr_connector.router import evaluation_router

__all__ = ["Candidate", "Connector", "Judge", "evaluation_router", "replay"]

_MODULE_BY_NAME = {
    "Candidate": "replays",
    "Connector": "connector",
    "Judge": "judges",
    "evaluation_router": "router",
    "replay": "replays",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
