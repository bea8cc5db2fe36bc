"""A stub Langfuse server on loopback. `langfuse_api` implements the routes.

    with run_langfuse_stub() as langfuse:
        project = langfuse.add_project("acme")
        with launch_server(config=langfuse.config, env=langfuse.env) as server: ...

`project.fail_requests(429, retry_after=1)` scripts the next response, and
`project.get_rejection_status` a partial 207.
"""

import base64
import gzip
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.stubs.langfuse_api import ApiError, Project, Request


class LangfuseStub(ThreadingHTTPServer):
    """An HTTP server that routes each request to the project that its keys belong to."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.projects = {}
        self.lock = threading.Lock()

    def add_project(self, tenant):
        """Return the project of `tenant`, creating it if needed. Call before reading `config`."""
        return self.projects.setdefault(tenant, Project(tenant, self.url))

    @property
    def config(self):
        """The section of the `EVALR_CONFIG` file that assigns each tenant its project."""
        return "".join(
            f'[langfuse.{tenant}]\nbase_url = "{self.url}"\n'
            f'public_key_env = "PUBLIC_{project.id}"\nsecret_key_env = "SECRET_{project.id}"\n'
            for tenant, project in self.projects.items()
        )

    @property
    def env(self):
        """The environment variables that `config` refers to."""
        return {
            f"{prefix}_{project.id}": key
            for project in self.projects.values()
            for prefix, key in (("PUBLIC", project.public_key), ("SECRET", project.secret_key))
        }

    def authenticate_project(self, authorization):
        """Return the project for an `Authorization` header, or raise a 401."""
        credentials = base64.b64decode(authorization.removeprefix("Basic ")).decode()
        for project in self.projects.values():
            if credentials == f"{project.public_key}:{project.secret_key}":
                return project
        raise ApiError(401, "Invalid credentials. Confirm that you've configured the correct host.")


def run_langfuse_stub():
    """Return a context manager that runs a `LangfuseStub`."""
    return run_http_server(LangfuseStub())


@contextmanager
def run_http_server(server):
    """Run an `http.server` in a thread, so that it outlives any one test's event loop."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        request = self._read_request()
        try:
            with self.server.lock:
                project = self.server.authenticate_project(self.headers.get("Authorization", ""))
                response = project.handle_request(request)
        except ApiError as error:
            response = error.response
        request.status = response.status
        self._write_response(response)

    do_GET = do_POST = do_DELETE = handle_request

    def log_message(self, *args):
        pass

    def _read_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        url = urlsplit(self.path)
        return Request(
            method=self.command,
            path=url.path.removeprefix("/api/public"),
            query=dict(parse_qsl(url.query)),
            headers=dict(self.headers),
            body=body,
            received_at=time.monotonic(),
        )

    def _write_response(self, response):
        body = json.dumps(response.body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        self.send_response(response.status)
        for name, value in (headers | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
