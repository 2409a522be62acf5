"""Serves Prometheus metrics over HTTP from background threads."""

import errno
import socket
import threading
from socketserver import ThreadingTCPServer
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.registry import Collector

from launchpad.errors import PreflightError

MAX_CONNECTIONS = 32


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass


class MetricsServer(ThreadingTCPServer, WSGIServer):
    """Limits and times out connections: prometheus-client's server never closes idle ones."""

    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int) -> None:
        """Bind the port. Requests are not answered until `serve` is called."""
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        try:
            self.address_family, *_, address = socket.getaddrinfo(
                host.strip("[] "), port, type=socket.SOCK_STREAM
            )[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            is_port_error = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
            raise PreflightError(
                f"cannot serve metrics on port {port} of {host}: "
                f"{getattr(error, 'strerror', None) or 'not a valid host name'}",
                fix="give another --metrics-port, or 0 for any that is free"
                if is_port_error
                else "give --metrics-host an address of this machine, or 0.0.0.0 for all of them",
            ) from None

    @property
    def url(self) -> str:
        host = f"[{self.server_name}]" if ":" in self.server_name else self.server_name
        return f"http://{host}:{self.server_port}/metrics"

    def serve(self, collector: Collector) -> None:
        registry = CollectorRegistry()
        registry.register(collector)
        self.set_app(make_wsgi_app(registry))
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def server_bind(self) -> None:
        """Skip HTTPServer's reverse DNS lookup, which can take many seconds."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_address = bound_address = self.socket.getsockname()
        self.server_name, self.server_port = bound_address[:2]
        self.setup_environ()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Keep client disconnects and timeouts out of the job's console."""
