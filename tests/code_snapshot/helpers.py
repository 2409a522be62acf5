"""Runs attempts of a script with the real snapshot manager and hooks, but without torchrun."""

import asyncio
import contextlib
import os
import subprocess
import sys
import textwrap

from launchpad.record.lookup import create_run
from launchpad.record.writer import RunWriter
from launchpad.spec.load import load_job
from launchpad.supervisor.agent.code_snapshot_manager import CodeSnapshotManager
from launchpad.supervisor.agent.launch_config import PROBE_DIRECTORY


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(content))


def commit_all(directory):
    """Return the commit's hash."""
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


class FakeAgent:
    """Also acts as the reporter and the console. Each instance represents a new leader."""

    def __init__(self, *arguments, run_directory=None, python=sys.executable):
        self.spec, self.run_directory = load_job(arguments, {}), run_directory or create_run(None)
        self.messages, self._python = [], python
        self.log = self.messages.append
        self._loop = asyncio.new_event_loop()
        self.manager = CodeSnapshotManager(self.spec, self, self.log)
        self.has_new_code = self.manager.attach_reporter(self)

    def suppress_errors(self, part):
        return contextlib.nullcontext()

    def warn(self, topic, ranks, text):
        self.log(text)

    def record(self, event_type, **fields):
        writer = RunWriter(self.run_directory)
        writer.record(event_type, **fields)
        writer.close()

    def start_attempt(self):
        """Return once the snapshot is taken."""

        async def prepare():
            events = (
                self.run_directory.read_events() if self.run_directory.event_log.exists() else ()
            )
            attempt_number = sum(event["type"] == "attempt-started" for event in events)
            setup = self.manager.prepare_attempt(
                self.run_directory, self.manager.pop_version(), 0, attempt_number
            )
            self.record("attempt-started", attempt=attempt_number)
            await self.manager.close()
            return setup

        self._setup = self._loop.run_until_complete(prepare())

    def execute(self, **variables):
        spec = self.spec
        python_path = filter(None, [str(PROBE_DIRECTORY / "site"), variables.get("PYTHONPATH")])
        env = os.environ | variables | self._setup.env | {"PYTHONPATH": ":".join(python_path)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        tokens = self._setup.rewrite.apply([spec.script, *spec.args])
        command = tokens if spec.no_python else [self._python, *["-m"] * spec.module, *tokens]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        self._loop.run_until_complete(self.manager.close())
        return result

    def read_output(self, **variables):
        result = self.execute(**variables)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout.split()

    def run_attempt(self, **variables):
        self.start_attempt()
        return self.read_output(**variables)
