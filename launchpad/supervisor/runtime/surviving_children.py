"""Tracks the children of ranks that exited with 0: they are killed only if the run fails."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from launchpad.supervisor.runtime.output_pipe import OutputPipe

_RELAY = Path(__file__).with_name("relay.py")


class SurvivingChildren:
    def __init__(self) -> None:
        self._process_groups: set[int] = set()
        self._parent_death_pipes: list[int] = []  # closing one kills a process group

    def adopt(self, process_groups: Iterable[int], parent_death_pipes: Iterable[int]) -> None:
        self._process_groups.update(process_groups)
        self._parent_death_pipes += parent_death_pipes

    def kill(self) -> None:
        for process_group in self._process_groups:
            with suppress(OSError):
                os.killpg(process_group, signal.SIGKILL)
        self._close_pipes()

    def release(self, output_pipes: Sequence[OutputPipe]) -> None:
        """Start a relay if any process still depends on our pipes. Raises OSError."""
        active_pipes = list(filter(_has_reader, self._parent_death_pipes))
        if active_pipes or output_pipes:
            _start_relay(active_pipes, output_pipes)
        self._close_pipes()

    def _close_pipes(self) -> None:
        for pipe in self._parent_death_pipes:
            os.close(pipe)
        self._process_groups, self._parent_death_pipes = set(), []


def _has_reader(writer: int) -> bool:
    poller = select.poll()
    poller.register(writer, select.POLLERR)
    return not poller.poll(0)


def _start_relay(parent_death_pipes: list[int], output_pipes: Sequence[OutputPipe]) -> None:
    exit_pipe, _ = os.pipe()  # the write end stays open until this process exits
    fds, streams = [exit_pipe, *parent_death_pipes], []
    with ExitStack() as stack:
        stack.callback(os.close, exit_pipe)
        for pipe in output_pipes:
            sink, redirect_file = pipe.route.sink, pipe.route.redirect_file
            targets = [os.dup(fd) for fd in (sink and sink.file, redirect_file) if fd]
            for target in targets:
                stack.callback(os.close, target)
            fds += [pipe.reader, *targets]
            streams.append((pipe.reader, targets))
        config = {
            "exit_pipe": exit_pipe,
            "streams": streams,
            "parent_death_pipes": parent_death_pipes,
        }
        subprocess.Popen(
            [sys.executable, "-I", "-S", _RELAY, json.dumps(config)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            pass_fds=fds,
            start_new_session=True,
        )
