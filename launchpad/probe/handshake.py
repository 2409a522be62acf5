"""A rank's handshake with the agent, which passes the pipes for stack dumps and signals."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
import sys

from . import wire

_PR_SET_PTRACER = 0x59616D61
_wakeup_pipes: set[int] = set()


def send_handshake(channel: wire.Channel, hello: wire.Message, protected_group: int) -> None:
    """Send `hello` and the pipes. `protected_group` already has a parent-death pipe."""
    dump_reader, dump_writer = os.pipe()
    signal_reader, signal_writer = os.pipe()
    descriptors = [dump_reader, signal_reader]
    if os.getpgrp() != protected_group:  # a launch script used `timeout` or `setsid`
        descriptors.append(wire.create_parent_death_pipe())
    channel.send({"kind": "probe", "group": os.getpgrp(), **hello}, descriptors)
    for descriptor in descriptors:
        os.close(descriptor)

    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    faulthandler.register(wire.STACK_DUMP_SIGNAL, dump_writer)
    with contextlib.suppress(ValueError):  # raised outside the main thread
        _start_reporting_signals(signal_writer)
    allow_tracing_by(wire.get_peer_credentials(channel.socket)[0])


def stop_reporting_signals() -> None:
    """Unset the wakeup descriptor: with no reader, Python would print an error for each signal."""
    with contextlib.suppress(ValueError):
        descriptor = signal.set_wakeup_fd(-1)
        if descriptor not in _wakeup_pipes:
            signal.set_wakeup_fd(descriptor)


def apply_start_message(message: wire.Message) -> None:
    """Set the environment and the arguments from the agent's `go` message."""
    os.environ.update(message["env"])
    if "args" in message:
        sys.argv[1:] = message["args"]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[:] = message["command"]


def _start_reporting_signals(pipe: int) -> None:
    """Make Python write the number of each signal that the script handles to `pipe`."""
    os.set_blocking(pipe, False)
    script_descriptor = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
    if script_descriptor == -1:
        _wakeup_pipes.add(pipe)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    else:
        signal.set_wakeup_fd(script_descriptor)


@functools.lru_cache(maxsize=None)
def allow_tracing_by(agent_pid: int) -> None:
    """Let the agent's py-spy attach under ptrace_scope=1. Forked children renew the permission."""
    with contextlib.suppress(ImportError, OSError):
        import ctypes

        arguments = [ctypes.c_ulong(value) for value in (agent_pid, 0, 0, 0)]
        allow = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PTRACER, *arguments)
        allow()
        os.register_at_fork(after_in_child=allow)
