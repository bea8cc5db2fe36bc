"""The modules that the fork server imports once, for all the processes that it forks."""

import gc
import importlib

PRELOADED_MODULES = [
    "app.cli",
    "app.main",
    "app.worker",
    # The service imports these modules on first use.
    "alembic.command",
    "anthropic",
    "app.judges.kinds.llm",
    "dspy.adapters.decision",
    "evalr.langfuse",
    "genai_prices.data",
    "httpcore",
    "langfuse",
    "openai.resources.chat.completions.completions",
    "pydantic_ai.models.anthropic",
    "pydantic_ai.models.openai",
    "pydantic_ai.models.typesafe",
    "requests",
    "scipy.stats",
    "sqlalchemy.ext.asyncio",
    "uvicorn.protocols.http.auto",
    "uvloop",
]

gc.disable()
for module_name in PRELOADED_MODULES:
    importlib.import_module(module_name)
gc.freeze()  # A collection in a forked process would copy the memory pages of these objects.
gc.enable()
