"""Statistics as pure functions, with no I/O and no knowledge of the API."""
