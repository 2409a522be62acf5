"""Runs scripts as real processes under the real probe and CheckpointManager.

It replaces torchrun and the leader, which test_end_to_end.py covers, so that an attempt takes
milliseconds.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from launchpad.checkpoints.manager.checkpoint_manager import CheckpointManager
from launchpad.checkpoints.resume.checkpoint_resume import CheckpointResume
from launchpad.checkpoints.resume.failure_point import FailurePoint
from launchpad.errors import LaunchpadError
from launchpad.probe.wire import Channel
from launchpad.spec.job import JobSpec

DEADLINE_S = 200


class Zygote:
    def __init__(self, *modules):
        self._control, remote_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        script = Path(__file__).with_name("zygote.py")
        self._process = subprocess.Popen(
            [sys.executable, "-u", script, str(remote_socket.fileno()), *modules],
            pass_fds=[remote_socket.fileno()],
            env={**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
            start_new_session=True,
        )
        remote_socket.close()

    def fork(self, **request):
        local_socket, remote_socket = socket.socketpair()
        with remote_socket:
            socket.send_fds(self._control, [json.dumps(request).encode()], [remote_socket.fileno()])
        pid = int(self._control.recv(32))
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid), Channel(local_socket)
        return None, Channel(local_socket)

    def close(self):
        self._control.close()
        self._process.wait()


@dataclass
class Attempt:
    resume: CheckpointResume
    succeeded: bool
    progress: bool
    abort_error: LaunchpadError | None


class Job:
    def __init__(self, zygote, directory, script, *args, ranks=1, **options):
        self.zygote, self.directory, self.ranks = zygote, directory, ranks
        self.events, self.messages = [], []
        self.attempts = 0
        self.edit(script)
        if "checkpoint_dir" in options:
            options["checkpoint_dir"] = directory / options["checkpoint_dir"]
        self.spec = JobSpec(script="train.py", args=args, cwd=directory, **options)
        self.lose_supervisor()

    def edit(self, script):
        (self.directory / "train.py").write_text("from toy import *\n" + textwrap.dedent(script))

    def lose_supervisor(self):
        """Keep only what `launchpad resume` has after a SIGKILL: the event log and the disk."""
        self.checkpoint_manager = CheckpointManager(
            self.spec, list(self.events), self._record, self.messages.append
        )

    def _record(self, type, **fields):
        self.events.append(json.loads(json.dumps({"type": type, **fields})))

    def of_type(self, type):
        return [(self.relative(e["path"]), e.get("step")) for e in self.events if e["type"] == type]

    def relative(self, path):
        return os.path.relpath(path, self.directory)

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def prepare(self, older=False, failed_path=None):
        self.attempts += 1
        return self.checkpoint_manager.prepare_attempt(
            self.attempts - 1, self.ranks, older, failed_path
        )

    def attempt(self, *, older=False, close=True, each_message=None, **env):
        resume = self.prepare(older)
        env = {**resume.env, **{name.upper(): str(value) for name, value in env.items()}}
        env |= {
            "TOY_STORE": str(self.directory / f"store{self.attempts}"),
            "TOY_RANKS": str(self.ranks),
        }
        address = f"rig-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)  # for the ranks' child processes
        self._listener.bind("\0" + address)
        self._listener.listen()
        started = [
            self.zygote.fork(
                rank=rank,
                address=address,
                agent_pid=os.getpid(),
                cwd=str(self.directory),
                args=resume.args,
                env={**env, "TOY_RANK": str(rank)},
                settings=resume.settings,
                observe_only=self.spec.observe_only,
            )
            for rank in range(self.ranks)
        ]
        self.channels = {rank: channel for rank, (_, channel) in enumerate(started)}
        self._processes = [process for process, _ in started if process]
        try:
            finished = self._serve(each_message or (lambda rank, message: None))
        finally:
            self.kill()
            self._listener.close()
        progress = self.checkpoint_manager.close_attempt() if close else False
        succeeded = finished == self.ranks and self.checkpoint_manager.verify_success()
        if close and not succeeded:
            failure = (
                None
                if self.checkpoint_manager.abort_error
                else FailurePoint(self.attempts - 1, "killed")
            )
            self.checkpoint_manager.restart.record_failure(failure)
        return Attempt(resume, succeeded, progress, self.checkpoint_manager.abort_error)

    def kill(self):
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _serve(self, each_message):
        checkpoint_manager, finished, has_failed = self.checkpoint_manager, set(), False
        deadline = time.monotonic() + DEADLINE_S
        while self.channels:
            assert time.monotonic() < deadline, self.log
            sockets = [self._listener, *(channel.socket for channel in self.channels.values())]
            ready, _, _ = select.select(sockets, [], [], 0.05)
            for rank, channel in list(self.channels.items()):
                try:
                    messages = channel.receive() if channel.socket in ready else []
                except EOFError, ConnectionError:
                    self.channels.pop(rank).socket.close()
                    checkpoint_manager.record_rank_exit(rank)
                    if rank not in finished:
                        has_failed = True
                        checkpoint_manager.mark_fault()
                    continue
                for message in messages:
                    if message["kind"] == "finished":
                        finished.add(rank)
                    self._deliver(rank, channel, message)
                    each_message(rank, message)
            if self._listener in ready:
                self._serve_child()
            if not ready:
                checkpoint_manager.poll()
            if checkpoint_manager.abort_error or (has_failed and not checkpoint_manager.is_saving):
                self.kill()
        return len(finished)

    def _serve_child(self):
        channel = Channel(self._listener.accept()[0])
        with channel.socket, contextlib.suppress(EOFError, ConnectionError):
            hello = channel.wait_for_messages()[0]
            message = {**hello["message"], "is_child": True}
            assert message["kind"].startswith("checkpoint"), message
            channel.send({"answer": self.checkpoint_manager.handle_message(hello["rank"], message)})

    def _deliver(self, rank, channel, message):
        if message["kind"].startswith("checkpoint"):
            answer = self.checkpoint_manager.handle_message(rank, message)
            if "question" in message:
                with contextlib.suppress(ConnectionError):
                    channel.send(
                        {"kind": "answer", "question": message["question"], "answer": answer}
                    )

    def run_to_end(self, **env):
        attempt = self.attempt(**env)
        assert attempt.succeeded, (attempt.abort_error, self.messages, self.log)
        self.checkpoint_manager.finish(True)
        return attempt

    def snapshot(self, under="out"):
        files = sorted(path for path in (self.directory / under).rglob("*") if path.is_file())
        return {self.relative(path): path.read_bytes() for path in files}

    def names(self, under="out"):
        return sorted(os.listdir(self.directory / under))

    def set_aside(self):
        return sorted(path.name for path in self.directory.glob(".launchpad/*/aside/*"))

    def steps_run(self):
        """Return the steps that rank 0 ran, in all attempts."""
        return [int(line[5:]) for line in self.log.splitlines() if line.startswith("step ")]
