"""The Unix socket server that accepts connections from the probes in a job's processes."""

import asyncio
import os
import socket
from collections.abc import Callable

from launchpad.probe.wire import Message, get_peer_credentials
from launchpad.supervisor.agent.rank import Connection


class ProbeServer:
    """Passes each connection and its first message to `on_hello`, which takes ownership."""

    def __init__(self, on_hello: Callable[[Connection, Message], None]) -> None:
        # An abstract socket leaves no file after SIGKILL. Peers are authenticated by uid.
        self.address = f"launchpad-{os.urandom(12).hex()}"
        self._on_hello = on_hello
        self._pending_connections: set[Connection] = set()
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind("\0" + self.address)
        self._server.listen(socket.SOMAXCONN)
        asyncio.get_running_loop().add_reader(self._server, self._accept_connection)

    def close(self) -> None:
        for connection in self._pending_connections:
            connection.close()
        asyncio.get_running_loop().remove_reader(self._server)
        self._server.close()

    def _accept_connection(self) -> None:
        peer_socket, _ = self._server.accept()
        if get_peer_credentials(peer_socket)[1] != os.geteuid():
            peer_socket.close()
            return
        connection = Connection(peer_socket)
        self._pending_connections.add(connection)
        connection.on_close = lambda: self._pending_connections.discard(connection)
        connection.on_message = lambda hello: self._handle_hello(connection, hello)

    def _handle_hello(self, connection: Connection, hello: Message) -> None:
        self._pending_connections.discard(connection)
        self._on_hello(connection, hello)
