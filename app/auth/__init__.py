"""API keys, which identify a request's tenant and scopes."""
