"""A loopback HTTP server for the explorer page, accessible only through its secret URL.

The secret token in the URL excludes other users and programs. Other sites in the user's browser are also rejected by
the Host header, which prevents DNS rebinding, and by the Origin header. The content security policy forbids the page
to load anything from another origin.
"""

import json
import os
import re
import secrets
import socketserver
import sys
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any

from sepset.errors import SepsetError
from sepset.explore.session import ExplorerSession

MAX_REQUEST_BYTES = 1 << 20
_LOCAL_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # an SSH tunnel may change the port
_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class ExplorerServer(socketserver.ThreadingTCPServer):
    """Serves one session. It listens from construction, and port 0 selects any free port."""

    daemon_threads = True
    allow_reuse_address = os.name == "posix"  # on Windows it would let another program bind the same port
    request_queue_size = 32

    def __init__(self, session: ExplorerSession, port: int = 0) -> None:
        self.session = session
        self.secret = secrets.token_urlsafe(24)
        self.static_files = {file.name: file for file in files("sepset.explore").joinpath("page").iterdir()}
        super().__init__(("127.0.0.1", port), _ExplorerRequestHandler)

    @property
    def url(self) -> str:
        """The URL of the page, including the secret."""
        return f"http://127.0.0.1:{self.server_address[1]}/{self.secret}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Report every error except a disconnection, which occurs when the page is closed during a query."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _ExplorerRequestHandler(BaseHTTPRequestHandler):
    """Serves the static files and the model on GET, and queries on POST."""

    server: ExplorerServer
    timeout = 30

    def do_GET(self) -> None:
        resource_name = self._authorize_request()
        if resource_name is None:
            return
        if resource_name == "model":
            self._send_json(self.server.session.model_description)
            return
        static_file = self.server.static_files.get(resource_name or "index.html")
        if static_file is None:
            self._send_error_message(HTTPStatus.NOT_FOUND, "There is no such page.")
            return
        extension = static_file.name.rpartition(".")[2]
        self._send_body(HTTPStatus.OK, _CONTENT_TYPES.get(extension, "text/plain"), static_file.read_bytes())

    def do_POST(self) -> None:
        resource_name = self._authorize_request()
        if resource_name is None:
            return
        session = self.server.session
        query_handlers = {"posteriors": session.query_posteriors, "separation": session.query_separation}
        content_length = self.headers.get("Content-Length", "")
        if resource_name not in query_handlers:
            self._send_error_message(HTTPStatus.NOT_FOUND, "There is no such query.")
        elif not re.fullmatch("[0-9]{1,9}", content_length) or int(content_length) > MAX_REQUEST_BYTES:
            message = f"A query needs a Content-Length of at most {MAX_REQUEST_BYTES:,} bytes."
            self._send_error_message(HTTPStatus.BAD_REQUEST, message)
        else:
            self._handle_query(query_handlers[resource_name], self.rfile.read(int(content_length)))

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since each request contains the secret."""

    def _authorize_request(self) -> str | None:
        """Return the name of the requested resource, or send status 403 and return None."""
        host = self.headers.get("Host", "")
        expected_origin = f"http://{host}"
        if not _LOCAL_HOST_PATTERN.fullmatch(host) or self.headers.get("Origin", expected_origin) != expected_origin:
            self._send_error_message(HTTPStatus.FORBIDDEN, "Only Sepset's own page may call this server.")
            return None
        url_path = self.path.partition("?")[0]
        secret, separator, resource_name = url_path[1:].partition("/")
        if not separator or not secrets.compare_digest(secret.encode(), self.server.secret.encode()):
            message = "Open the full URL that `sepset explore` printed, including its trailing slash."
            self._send_error_message(HTTPStatus.FORBIDDEN, message)
            return None
        return resource_name

    def _handle_query(self, query_handler: Callable[[Any], Any], body: bytes) -> None:
        try:
            query = json.loads(body)
        except ValueError, RecursionError:
            self._send_error_message(HTTPStatus.BAD_REQUEST, "A query must be JSON.")
            return
        try:
            self._send_json(query_handler(query))
        except SepsetError as error:
            self._send_error_message(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))

    def _send_error_message(self, status: HTTPStatus, message: str) -> None:
        self._send_body(status, "text/plain", message.encode(errors="backslashreplace"))

    def _send_json(self, data: Any) -> None:
        self._send_body(HTTPStatus.OK, "application/json", json.dumps(data, separators=(",", ":")).encode())

    def _send_body(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        headers = {"Content-Type": f"{content_type}; charset=utf-8", "Content-Length": len(body), **_SECURITY_HEADERS}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
