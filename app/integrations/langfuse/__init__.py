"""The adapter for Langfuse. Only `sdk` imports the SDK at module level, since that is slow."""
