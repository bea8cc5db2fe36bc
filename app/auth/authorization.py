"""Authenticated routes. A route declares its scopes by taking a caller type, such as `Reader`."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request

from app.auth.queries import Caller, authenticate_key
from app.auth.scopes import Scope
from app.base.errors import Forbidden, Unauthorized
from app.http.routing import StrictRoute, walk_dependencies


class ScopeRequirement:
    """A dependency that provides the caller, whose key must have one of `scopes`, or `admin`."""

    def __init__(self, *scopes: Scope) -> None:
        self.scopes = (*scopes, "admin")

    async def __call__(self, request: Request) -> Caller:
        """Return the caller that the route has already authenticated."""
        return request.state.caller


Admin = Annotated[Caller, Depends(ScopeRequirement())]
Reader = Annotated[Caller, Depends(ScopeRequirement("read"))]
Ingester = Annotated[Caller, Depends(ScopeRequirement("ingest"))]
Reviewer = Annotated[Caller, Depends(ScopeRequirement("review"))]
IngesterOrReader = Annotated[Caller, Depends(ScopeRequirement("ingest", "read"))]
ReviewerOrReader = Annotated[Caller, Depends(ScopeRequirement("review", "read"))]
AnyCaller = Annotated[Caller, Depends(ScopeRequirement("ingest", "read", "review"))]


class AuthenticatedRoute(StrictRoute):
    """A route that enforces its `ScopeRequirement`, and cannot be declared without one.

    The key is checked before the body is read. A dependency would run only afterwards.
    """

    def __init__(self, path: str, *args: Any, **options: Any) -> None:
        super().__init__(path, *args, **options)
        requirements = {
            dependency.call
            for dependency in walk_dependencies(self.dependant)
            if isinstance(dependency.call, ScopeRequirement)
        }
        if len(requirements) != 1:
            raise TypeError(f"{path} must take exactly one kind of caller, such as Reader")
        self.scopes = requirements.pop().scopes
        security = [{"key": [scope]} for scope in self.scopes]
        self.openapi_extra = {**(self.openapi_extra or {}), "security": security}

    async def authorize_request(self, request: Request) -> None:
        """Set `request.state.caller` from the API key, or raise `Unauthorized` or `Forbidden`."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise Unauthorized("Send a key, as the header `Authorization: Bearer KEY`.")
        async with request.state.service.db.connection() as conn:
            caller = await authenticate_key(conn, secret.strip())
        if not any(scope in caller.scopes for scope in self.scopes):
            raise Forbidden(
                f"This needs a key with the scope {' or '.join(self.scopes)}, "
                f"and yours has {' and '.join(caller.scopes)}."
            )
        request.state.caller = caller


def create_authenticated_router(tag: str) -> APIRouter:
    """Create a router whose routes all require an API key, and have the OpenAPI tag `tag`."""
    return APIRouter(route_class=AuthenticatedRoute, tags=[tag])
