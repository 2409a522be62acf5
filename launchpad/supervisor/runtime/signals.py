"""Turns signals and termination notices into stop requests, which the current attempt executes."""

import asyncio
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from launchpad.job_environment import JobEnvironment, RunResult, TerminationNotice
from launchpad.serialization import Key
from launchpad.supervisor.runtime.console import STDERR, STDOUT
from launchpad.supervisor.runtime.threads import run_in_thread

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_HANGUP_DELAY_S = 1.0


@dataclass(frozen=True)
class StopRequest:
    signal_number: Annotated[int, Key("number")]
    # Set if the scheduler, and not a user, is stopping the node.
    notice: Annotated[TerminationNotice | None, Key("notice")] = None
    is_from_cancel_command: Annotated[bool, Key("by_command")] = False

    def to_run_result(self) -> RunResult:
        exit_code = 128 + self.signal_number
        if self.notice:
            return RunResult("queued", self.notice.evidence, exit_code, self.notice.cause)
        if self.is_from_cancel_command:
            return RunResult("cancelled", "by `launchpad cancel`", exit_code)
        reason = f"ended by {signal.Signals(self.signal_number).name}"
        if self.signal_number == signal.SIGHUP:
            return RunResult("failed", reason, exit_code, "hangup")
        return RunResult("cancelled", reason, exit_code)


class SignalHandler:
    def __init__(self, job_environment: JobEnvironment) -> None:
        self.request: StopRequest | None = None
        self.terminating_nodes: set[int] = set()  # the nodes that received a termination notice
        self.is_urgent = False
        self.on_change: Callable[[], None] = lambda: None
        self._job_environment = job_environment
        self._classify_tasks: set[asyncio.Task[None]] = set()
        self._terminals = [fd for fd in (STDOUT, STDERR) if os.isatty(fd)]
        with suppress(OSError):
            self._terminals.append(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY))

    def install(
        self, extra_signal_names: Sequence[str], signal_ranks: Callable[[int], None]
    ) -> None:
        loop = asyncio.get_running_loop()
        for signal_number in {
            *_STOP_SIGNALS,
            *(signal.Signals[name] for name in extra_signal_names),
        } - {signal.SIGHUP}:
            loop.add_signal_handler(signal_number, self._on_signal, int(signal_number))
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
            # Delayed, because an exiting shell may send SIGHUP just before its terminal closes.
            loop.add_signal_handler(
                signal.SIGHUP, loop.call_later, _HANGUP_DELAY_S, self._on_hangup
            )
        loop.add_signal_handler(signal.SIGTSTP, self._suspend, signal_ranks)

    @staticmethod
    def ignore_stop_signals() -> None:
        """Ignore stop signals while the result is recorded: a requeue sends SIGTERM at once."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        for signal_number in _STOP_SIGNALS:
            asyncio.get_running_loop().remove_signal_handler(signal_number)
            signal.signal(signal_number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    async def wait_for_classification(self) -> StopRequest | None:
        """Return the stop request, after the scheduler has been queried for each signal's cause."""
        await asyncio.gather(*self._classify_tasks)
        return self.request

    def poll_termination_notice(self) -> None:
        if self.request is None and (notice := self._job_environment.poll_termination_notice()):
            self.request_stop(StopRequest(int(signal.SIGTERM), notice))

    def request_stop(self, request: StopRequest, *, node: int = 0, is_urgent: bool = False) -> None:
        # A user's request overrides a termination notice, or a cancelled job would be requeued.
        if self.request is None or (self.request.notice and not request.notice):
            self.request = request
        if request.notice:
            self.terminating_nodes.add(node)
        self.is_urgent |= is_urgent
        self.on_change()

    def cancel(self, is_urgent: bool) -> None:
        self.request_stop(
            StopRequest(int(signal.SIGTERM), is_from_cancel_command=True), is_urgent=is_urgent
        )

    def clear_termination_notice(self) -> None:
        """Clear the request after other nodes were terminated, so that the job can continue."""
        if self.request and self.request.notice and 0 not in self.terminating_nodes:
            self.request, self.terminating_nodes = None, set()

    def _on_signal(self, signal_number: int) -> None:
        # A repeated keyboard signal is urgent. A repeated SIGTERM is not: schedulers resend it.
        if signal_number in _KEYBOARD_SIGNALS or type(self._job_environment) is JobEnvironment:
            self.request_stop(
                StopRequest(signal_number),
                is_urgent=self.request is not None and signal_number in _KEYBOARD_SIGNALS,
            )
            return

        async def classify_signal() -> None:
            notice = None
            with suppress(Exception):
                notice = await run_in_thread(
                    lambda: self._job_environment.classify_signal(signal_number)
                )
            self.request_stop(StopRequest(signal_number, notice))

        task = asyncio.ensure_future(classify_signal())
        self._classify_tasks.add(task)
        task.add_done_callback(self._classify_tasks.discard)

    def _on_hangup(self) -> None:
        if all(map(os.isatty, self._terminals)):  # a closed terminal does not stop training
            self.request_stop(StopRequest(int(signal.SIGHUP)))

    @staticmethod
    def _suspend(signal_ranks: Callable[[int], None]) -> None:
        """Forward Ctrl-Z, which reaches only launchpad because each rank has its own session."""
        signal_ranks(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        signal_ranks(signal.SIGCONT)
