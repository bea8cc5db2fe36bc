"""HTTP conventions that every route shares: bodies, parameters, errors and OpenAPI."""
