"""Drops the signals that Slurm sends to every process of the job, so that a rank can still save.

The signals are caught, never blocked or ignored, because subprocesses would inherit that.
faulthandler catches them: it needs no GIL, and leaves Python's handler table as the script set it.
torchrun has these signals blocked, so a signal that is pending there was job-wide, and is dropped.
Any other signal is redelivered.

The processes that multiprocessing starts get the filter too, since their death fails the rank.
`Process.terminate` sends them `_TERMINATE_CHILD` in place of SIGTERM, so that it still takes effect
immediately.
"""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import functools
import os
import signal
import socket
import struct
import sys
import time
import warnings
from typing import TYPE_CHECKING, Any, Callable, Iterator

if TYPE_CHECKING:
    from .rank import Probe

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_TERMINATE_CHILD = signal.SIGRTMAX - 8
_SIGNAL_DELIVERY_TIMEOUT_S = 0.5  # Slurm signals the processes one by one
_STOP_MESSAGE_TIMEOUT_S = 1.0  # the agent's `stopping` message may be read after its signal
_POLL_INTERVAL_S = 0.002
_SIGACTION_BYTES = 256


@contextlib.contextmanager
def _block_signals(signal_numbers: Any) -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal_numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _get_parent_pid(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[1])


def _is_pending(pid: int, signal_number: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        for line in file:
            if line.startswith(b"ShdPnd:"):
                return bool(int(line.split()[1], 16) >> (signal_number - 1) & 1)
    return False


def _receive_writer_pid(dump_socket: socket.socket, flags: int) -> int:
    _, [(_, _, credentials)], _, _ = dump_socket.recvmsg(1 << 16, socket.CMSG_SPACE(12), flags)
    pid: int = struct.unpack("iII", credentials)[0]
    if pid <= 0:
        raise EOFError
    return pid


class SignalFilter:
    def __init__(self, torchrun_pid: int) -> None:
        self._torchrun_pid = torchrun_pid
        self._is_stopping: Callable[[], bool] = lambda: False
        self._child_pid: int | None = None  # this process, if multiprocessing started it
        self._original_set_handler = signal.signal
        self._save_signal = os.environ.get("LAUNCHPAD_SAVE_SIGNAL")
        self._dump_descriptors: dict[int, int] = {}  # faulthandler's output, by signal number
        self._intercepted_signals: set[int] = set()
        self._saved_masks: dict[int, Any] = {}
        self._is_disabled = False
        # Block the signals during a fork, or a child that is terminated immediately would catch
        # them.
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._after_fork,
            after_in_child=self._after_fork_in_child,
        )

    def enable(self, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping, self._is_disabled = is_stopping, False
        for signal_number in _SIGNALS:
            self._update_interception(signal_number)

    def enable_in_child(self) -> None:
        """Filter signals in a process that multiprocessing started, until its parent exits."""
        if self._child_pid == os.getpid():
            return
        self._child_pid, parent_pid = os.getpid(), os.getppid()
        self._dump_descriptors = {}  # the reader threads do not survive a fork
        self.enable(lambda: os.getppid() != parent_pid)

    def set_handler(self, signal_number: Any, handler: Any) -> Any:
        """Replace `signal.signal`."""
        if signal_number not in _SIGNALS:
            return self._original_set_handler(signal_number, handler)
        self.release_signal(signal_number)
        try:
            return self._original_set_handler(signal_number, handler)
        finally:
            with contextlib.suppress(Exception):
                self._update_interception(signal_number)

    def _update_interception(self, signal_number: int) -> None:
        """Intercept the signal, unless the script handles it as USR1, USR2 or its save signal."""
        handler = signal.getsignal(signal_number)
        is_default, is_sigterm = handler == signal.SIG_DFL, signal_number == signal.SIGTERM
        if is_default or (is_sigterm and self._save_signal != "SIGTERM" and callable(handler)):
            self.intercept_signal(signal_number)
        if is_sigterm and self._child_pid == os.getpid():
            # The default action needs no GIL, so it also ends a child blocked in native code.
            self._original_set_handler(
                _TERMINATE_CHILD, handler if is_default else self._deliver_sigterm
            )

    def _deliver_sigterm(self, *_: object) -> None:
        self.release_signal(signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)

    def intercept_signal(self, signal_number: int) -> None:
        if self._is_disabled:
            return
        if signal_number not in self._dump_descriptors:
            reader, writer = socket.socketpair()
            reader.setblocking(True)
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            writer.setblocking(False)
            self._dump_descriptors[signal_number] = writer.detach()
            with _block_signals(range(1, signal.SIGSYS)):
                _thread.start_new_thread(self._run_filter_loop, (signal_number, reader))
        faulthandler.register(
            signal_number, self._dump_descriptors[signal_number], all_threads=False
        )
        self._intercepted_signals.add(signal_number)

    def release_signal(self, signal_number: int) -> bool:
        """Restore the previous handler. Return whether the signal was intercepted."""
        was_intercepted = signal_number in self._intercepted_signals
        self._intercepted_signals.discard(signal_number)
        if was_intercepted:
            faulthandler.unregister(signal_number)
        return was_intercepted

    def disable(self) -> None:
        self._is_disabled = True
        for signal_number in _SIGNALS:
            self.release_signal(signal_number)

    @contextlib.contextmanager
    def suspend(self) -> Iterator[None]:
        intercepted = [
            signal_number for signal_number in _SIGNALS if self.release_signal(signal_number)
        ]
        try:
            yield
        finally:
            for signal_number in intercepted:
                self.intercept_signal(signal_number)

    def _run_filter_loop(self, signal_number: int, reader: socket.socket) -> None:
        with contextlib.suppress(Exception):
            while True:
                receiver_pids = {_receive_writer_pid(reader, 0)}
                is_job_wide = self._is_job_wide(signal_number)
                with contextlib.suppress(BlockingIOError):
                    while True:  # the rest of the stack that faulthandler wrote
                        receiver_pids.add(_receive_writer_pid(reader, socket.MSG_DONTWAIT))
                if is_job_wide:
                    continue
                for child_pid in receiver_pids - {
                    os.getpid()
                }:  # forked by C code, with this handler
                    with contextlib.suppress(OSError):
                        os.kill(child_pid, signal.SIGKILL)
                if os.getpid() in receiver_pids:
                    self._redeliver_signal(signal_number)

    def _is_job_wide(self, signal_number: int) -> bool:
        start_time = time.monotonic()
        while not self._is_stopping():
            is_pending = _is_pending(self._torchrun_pid, signal_number)
            waited_s = time.monotonic() - start_time
            if waited_s > (_STOP_MESSAGE_TIMEOUT_S if is_pending else _SIGNAL_DELIVERY_TIMEOUT_S):
                return is_pending
            time.sleep(_POLL_INTERVAL_S)
        return False

    def _redeliver_signal(self, signal_number: int) -> None:
        was_intercepted = self.release_signal(signal_number)
        os.kill(os.getpid(), signal_number)
        if was_intercepted:
            time.sleep(_SIGNAL_DELIVERY_TIMEOUT_S)  # so that another thread can receive it
            self.intercept_signal(signal_number)

    def _before_fork(self) -> None:
        self._saved_masks[_thread.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def _after_fork(self) -> None:
        mask = self._saved_masks.pop(_thread.get_ident(), None)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _after_fork_in_child(self) -> None:
        self.disable()
        self._after_fork()


def _patch_dataloader_workers(signal_handling: Any, signal_filter: SignalFilter) -> None:
    set_handlers = signal_handling._set_worker_signal_handlers

    @functools.wraps(set_handlers)
    def set_handlers_with_filter() -> None:
        with signal_filter.suspend():
            set_handlers()
            with contextlib.suppress(Exception):
                _copy_native_handler(signal.SIGTERM, _TERMINATE_CHILD)
        with contextlib.suppress(Exception):
            # This includes the signals whose handler is inherited from the script.
            for signal_number in _SIGNALS:
                signal_filter.intercept_signal(signal_number)

    signal_handling._set_worker_signal_handlers = set_handlers_with_filter


def _copy_native_handler(source_signal: int, target_signal: int) -> None:
    """Copy a sigaction. torch's SIGTERM handler exits with 0 if the parent sent the signal."""
    import ctypes

    libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGACTION_BYTES)
    libc.sigaction(source_signal, None, action)
    libc.sigaction(target_signal, action, None)


def _patch_process_bootstrap(process: Any, signal_filter: SignalFilter) -> None:
    bootstrap = process.BaseProcess._bootstrap

    @functools.wraps(bootstrap)
    def bootstrap_with_filter(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            signal_filter.enable_in_child()
        return bootstrap(*args, **kwargs)

    process.BaseProcess._bootstrap = bootstrap_with_filter


def _patch_process_terminate(popen_fork: Any) -> None:
    """Send `_TERMINATE_CHILD`. The `Popen` of every start method derives from the patched class."""
    popen_class = popen_fork.Popen
    send_signal = popen_class._send_signal

    def get_returncode(popen: Any) -> Any:
        code = vars(popen)["returncode"]
        return -signal.SIGTERM.value if code == -_TERMINATE_CHILD else code

    popen_class.terminate = lambda popen: send_signal(popen, _TERMINATE_CHILD)
    popen_class.returncode = property(
        get_returncode, lambda popen, code: vars(popen).update(returncode=code)
    )


def _patch_spawn(util: Any, signal_filter: SignalFilter) -> None:
    """Suspend the filter: unlike subprocess, this may return before the child has called exec."""
    spawn = util.spawnv_passfds

    @functools.wraps(spawn)
    def spawnv_passfds(*args: Any, **kwargs: Any) -> Any:
        with signal_filter.suspend():
            return spawn(*args, **kwargs)

    util.spawnv_passfds = spawnv_passfds


def _hide_threads_from_fork_server() -> None:
    """Suppress the warning that, from Python 3.12, the filter's threads cause at each fork."""
    fork = os.fork

    @functools.wraps(fork)
    def fork_without_warning() -> int:
        if sys._getframe(1).f_globals.get("__name__") != "multiprocessing.forkserver":
            return fork()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return fork()

    os.fork = fork_without_warning


@functools.lru_cache(maxsize=None)
def _create_filter(probe: Probe, torchrun_pid: int) -> SignalFilter:
    signal_filter = SignalFilter(torchrun_pid)

    @functools.wraps(signal.signal)
    def set_handler_with_filter(signalnum: Any, handler: Any) -> Any:
        return signal_filter.set_handler(signalnum, handler)

    signal.signal = set_handler_with_filter
    hooks: dict[str, Callable[[Any], None]] = {
        "torch.utils.data._utils.signal_handling": lambda m: _patch_dataloader_workers(
            m, signal_filter
        ),
        "multiprocessing.process": lambda m: _patch_process_bootstrap(m, signal_filter),
        "multiprocessing.popen_fork": _patch_process_terminate,
        "multiprocessing.util": lambda m: _patch_spawn(m, signal_filter),
    }
    for module_name, hook in hooks.items():
        probe.after_import(module_name, hook, "signal-shield")
    probe.share_with_children("signal-filter", lambda: torchrun_pid, lambda _: None)
    if probe.is_child_process:
        probe.after_import(
            "multiprocessing.forkserver",
            lambda _: _hide_threads_from_fork_server(),
            "signal-shield",
        )
    return signal_filter


def install_in_child(probe: Probe, torchrun_pid: int) -> None:
    """Install the filter in a spawned process, a fork server or a fork server's child."""
    _create_filter(probe, torchrun_pid).enable_in_child()


def install(probe: Probe) -> None:
    signal_filter = _create_filter(probe, _get_parent_pid(os.getsid(0)))
    stop_signals: list[int] = []

    def handle_stopping(message: dict[str, Any]) -> None:
        signal_filter.disable()
        stop_signals.append(message["signal"])

    probe.register_handler("stopping", handle_stopping)
    signal_filter.enable(lambda: bool(stop_signals))
