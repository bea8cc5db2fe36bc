"""How every route reads its request: strict about parameters, and lenient about content types."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from difflib import get_close_matches
from typing import Any, override
from urllib.parse import unquote

from fastapi import FastAPI, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.datastructures import MutableHeaders
from starlette.types import Receive, Scope, Send

from app.base.errors import InvalidRequest
from app.http.bodies import DEFAULT_MAX_BODY_BYTES, parse_body, process_body, read_body


class BufferedRequest(Request):
    """A request whose body has already been read, decompressed and parsed."""

    def __init__(self, request: Request, content: bytes, parsed_content: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._content, self._parsed_content = content, parsed_content

    @override
    async def stream(self) -> AsyncGenerator[bytes]:
        """Yield the whole decompressed body as one chunk."""
        yield self._content

    @override
    async def json(self) -> Any:
        """Return the body that has already been parsed."""
        return self._parsed_content


class StrictRoute(APIRoute):
    """Rejects unknown parameters and oversized bodies, and parses any content type as JSON."""

    async def authorize_request(self, request: Request) -> None:
        """Raise a `Problem` to reject the request before its body is read."""

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Wrap FastAPI's handler: authorize, validate the parameters, then read the body."""
        call_endpoint = super().get_route_handler()
        parameter_names = set(_list_query_parameters(self.dependant))

        async def handle_request(request: Request) -> Response:
            await self.authorize_request(request)
            _validate_parameters(request, parameter_names)
            if request.method == "GET":
                return await call_endpoint(request)
            limit = self.max_body_size or DEFAULT_MAX_BODY_BYTES
            async with read_body(request.state.service, request, limit) as body:
                parsed_body = None
                if self.body_field and body:
                    # `curl -d` declares every body as a form.
                    MutableHeaders(scope=request.scope)["content-type"] = "application/json"
                    parsed_body = await process_body(body, parse_body)
                return await call_endpoint(BufferedRequest(request, body, parsed_body))

        return handle_request


class EscapedSlashApplication(FastAPI):
    """Keeps `%2F` escaped during routing, since an id in a path may contain a slash.

    A middleware would run too late for the instrumentation, which matches the route first.
    """

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if b"%" in scope.get("raw_path", b""):
            segments = map(unquote, scope["raw_path"].split(b"/"))
            scope["path"] = "/".join(
                segment.replace("%", "%25").replace("/", "%2F") for segment in segments
            )
        await super().__call__(scope, receive, send)


def walk_dependencies(root: Dependant) -> Iterator[Dependant]:
    """Yield `root` and all its transitive dependencies."""
    yield root
    for dependency in root.dependencies:
        yield from walk_dependencies(dependency)


def _list_query_parameters(root: Dependant) -> Iterator[str]:
    """Yield the name of each query parameter that a route or its dependencies declare."""
    for dependant in walk_dependencies(root):
        for parameter in dependant.query_params:
            annotation = parameter.field_info.annotation
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                yield from (field.alias or name for name, field in annotation.model_fields.items())
            else:
                yield parameter.alias


def _validate_parameters(request: Request, known_names: set[str]) -> None:
    """Unescape the path's parameters, and reject unknown query parameters and NUL characters."""
    path_parameters = request.path_params
    path_parameters.update({name: unquote(value) for name, value in path_parameters.items()})
    for name in request.query_params:
        if name not in known_names:
            matches = get_close_matches(name, known_names, n=1)
            accepted = ", ".join(sorted(known_names)) or "none"
            hint = f"did you mean `{matches[0]}`?" if matches else f"this route takes {accepted}"
            raise InvalidRequest.for_field(name, f"is not a parameter here; {hint}")
    for name, value in (*path_parameters.items(), *request.query_params.multi_items()):
        if "\x00" in value:
            raise InvalidRequest.for_field(name, "has a NUL character, which cannot be stored")
