"""Forwards requests from the child processes of ranks. Each request has its own connection."""

from collections.abc import Callable

from launchpad.probe.wire import Message
from launchpad.supervisor.agent.rank import Connection


class ChildRequests:
    def __init__(self, on_message: Callable[[int, Message], None]) -> None:
        self._on_message = on_message
        self._pending_requests: dict[tuple[int, int], Connection] = {}  # by pid and request ID

    def receive(self, connection: Connection, hello: Message) -> None:
        """Forward the message, then acknowledge it, or wait for `send_answer` if it needs one."""
        message = hello["message"] | {"pid": connection.pid, "is_child": True}
        connection.on_message = lambda _: None
        if "question" in message:
            key = (connection.pid, message["question"])
            self._pending_requests[key] = connection
            connection.on_close = lambda: self._remove_request(key)
        self._on_message(hello["rank"], message)
        if "question" not in message:
            connection.send({})
            connection.close()

    def send_answer(self, answer: Message) -> None:
        # The child closes the connection, so that an answer of any size is sent completely.
        if connection := self._pending_requests.get((answer["pid"], answer["question"])):
            connection.send(answer)

    def close(self) -> None:
        for connection in self._pending_requests.values():
            connection.close()
        self._pending_requests.clear()

    def _remove_request(self, key: tuple[int, int]) -> None:
        self._pending_requests.pop(key, None)
