"""The agent's handles on one rank: its processes, and the connections to their probes."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from launchpad.host.processes import list_descendants, read_stat
from launchpad.probe.wire import Channel, Message, encode_message, get_peer_credentials
from launchpad.supervisor.agent.rank_output import RankOutput
from launchpad.supervisor.runtime.child_processes import signal_process_group


class Connection:
    """A message socket to a rank. Sending never blocks, because the rank may be suspended."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.pid = get_peer_credentials(connection)[0]
        self.channel = Channel(connection)
        self.is_open = True
        self.on_message: Callable[[Message], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self._send_buffer = bytearray()
        asyncio.get_running_loop().add_reader(connection, self.read)

    def pop_descriptors(self) -> list[int]:
        return self.channel.pop_descriptors()

    def send(self, message: Message, fds: list[int] | None = None) -> None:
        if not self.is_open:
            return
        data = encode_message(message)
        if fds:
            with suppress(OSError):
                data = data[socket.send_fds(self.channel.socket, [data], fds) :]
        self._send_buffer += data
        self._flush()

    def read(self) -> bool:
        """Dispatch the messages received. Return whether more data may be available."""
        if not self.is_open:
            return False
        try:
            messages = self.channel.receive()
        except BlockingIOError:
            return False
        except EOFError, OSError, ValueError:
            self.close()
            self.on_close()
            return False
        for message in messages:
            self.on_message(message)
        return True

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            asyncio.get_running_loop().remove_reader(self.channel.socket)
            asyncio.get_running_loop().remove_writer(self.channel.socket)
            self.channel.socket.close()
            for fd in self.pop_descriptors():
                os.close(fd)

    def _flush(self) -> None:
        try:
            del self._send_buffer[: self.channel.socket.send(self._send_buffer)]
        except BlockingIOError:
            pass
        except OSError:
            self._send_buffer.clear()
        if self._send_buffer:
            asyncio.get_running_loop().add_writer(self.channel.socket, self._flush)
        else:
            asyncio.get_running_loop().remove_writer(self.channel.socket)


class ProbeClient:
    """A client of the probe in one Python process. With --no-python, a rank has 0 or more."""

    def __init__(self, connection: Connection, stack_dump_fd: int, signal_fd: int) -> None:
        self.connection, self.pid = connection, connection.pid
        self.latest_messages: dict[str, Message] = {}  # by kind
        self.pending_requests: set[str] = set()
        self.callbacks: list[Callable[[ProbeClient], None]] = []
        self._stack_dump_fd, self._signal_fd = stack_dump_fd, signal_fd
        os.set_blocking(stack_dump_fd, False)
        os.set_blocking(signal_fd, False)

    def send_request(self, kind: str) -> None:
        """Send a request, unless one of the same `kind` is still pending."""
        if kind not in self.pending_requests:
            self.pending_requests.add(kind)
            self.connection.send({"kind": kind})

    def has_replied(self, kind: str) -> bool:
        return kind not in self.pending_requests or not self.connection.is_open

    def is_reply_expected(self, kind: str) -> bool:
        return not (self.has_replied(kind) or "retired" in self.latest_messages)

    @staticmethod
    async def wait_for_replies(probes: list[ProbeClient], kind: str, timeout_s: float) -> bool:
        """Return whether all expected replies of this `kind` arrived within `timeout_s`."""
        loop = asyncio.get_running_loop()
        result: asyncio.Future[bool] = loop.create_future()
        pending_probes = {probe for probe in probes if probe.is_reply_expected(kind)}

        def on_probe_update(probe: ProbeClient) -> None:
            if not probe.is_reply_expected(kind):
                pending_probes.discard(probe)
            if not pending_probes:
                set_result(True)

        def set_result(have_all_replied: bool) -> None:
            if not result.done():
                result.set_result(have_all_replied)

        if not pending_probes:
            return True
        timer = loop.call_later(timeout_s, set_result, False)
        for probe in probes:
            probe.callbacks.append(on_probe_update)
        try:
            return await result
        finally:
            timer.cancel()
            for probe in probes:
                probe.callbacks.remove(on_probe_update)

    def record_message(self, message: Message | None) -> None:
        """Store `message` and run the callbacks. None means that the socket has closed."""
        if message is not None:
            self.latest_messages[message["kind"]] = message
            self.pending_requests.discard(message["kind"])
        for callback in self.callbacks:
            callback(self)

    def read_stack_dump(self) -> bytes:
        return _read_available(self._stack_dump_fd)

    def read_handled_signals(self) -> bytes:
        return _read_available(self._signal_fd)

    def close(self) -> None:
        self.connection.close()
        os.close(self._stack_dump_fd)
        os.close(self._signal_fd)


class Rank:
    def __init__(self, global_rank: int, local_rank: int, pid: int, output: RankOutput) -> None:
        self.global_rank, self.local_rank, self.pid, self.output = (
            global_rank,
            local_rank,
            pid,
            output,
        )
        self.command: list[str] = []  # empty until the program is started
        self.probes: list[ProbeClient] = []
        self.process_groups = {self.pid}
        self.parent_death_pipes: list[int] = []
        self.step_count = 0
        self.disconnect_task: asyncio.Task[None] | None = None
        self.exit_code: int | None = None
        self.handled_stop_signal: tuple[int, float] | None = None  # signal number and time

    @property
    def probe(self) -> ProbeClient | None:
        """The probe of the process that most likely runs the training loop."""
        connected_probes = [probe for probe in reversed(self.probes) if probe.connection.is_open]
        return max(connected_probes, key=_is_training, default=None)

    def list_descendants(self) -> list[int]:
        return list_descendants(self.pid)

    @property
    def output_bytes(self) -> int:
        return self.output.total_bytes

    def read_log_tail(self) -> bytes:
        return bytes(self.output.tail)

    def record_message(self, message: Message) -> None:
        self.step_count = max(self.step_count, message["steps"])

    def poll(self) -> int | None:
        """Return the exit code, if any. torchrun never reaps the rank, so /proc still has it."""
        if self.exit_code is None and (stat := read_stat(self.pid)) and stat.has_exited:
            self.exit_code = stat.exit_code
        return self.exit_code

    def read_pending(self) -> None:
        """Process the messages, handled signals and output that have not been read yet."""
        for probe in list(self.probes):
            while probe.connection.read():
                pass
        self.poll_handled_signals()
        self.output.read_pending()

    def poll_handled_signals(self) -> None:
        for probe in list(self.probes):
            for signal_number in set(probe.read_handled_signals()) & {
                signal.SIGINT,
                signal.SIGTERM,
            }:
                self.handled_stop_signal = (signal_number, time.monotonic())
            if not probe.connection.is_open:
                self.probes.remove(probe)
                probe.close()

    def send_signal(self, signal_number: int) -> None:
        # Drop empty process groups, because their IDs can be reused.
        self.process_groups = {
            group for group in self.process_groups if signal_process_group(group, signal_number)
        }

    def signal_training_process(self, signal_number: int) -> None:
        """Signal only the training process, not its dataloader workers or a wrapper script."""
        if self.probe or self.poll() is None:
            with suppress(OSError):
                os.kill(self.probe.pid if self.probe else self.pid, signal_number)

    def close(self) -> None:
        self.output.close()
        for probe in self.probes:
            probe.close()
        for pipe in self.parent_death_pipes:
            os.close(pipe)
        self.probes, self.parent_death_pipes = [], []


def _is_training(probe: ProbeClient) -> bool:
    sample = probe.latest_messages.get("sample", {})
    return bool(sample.get("steps") or sample.get("groups"))


def _read_available(fd: int) -> bytes:
    try:
        return os.read(fd, 1 << 16)
    except BlockingIOError:
        return b""
