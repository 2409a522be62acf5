"""Runs a script under the real probe, cold and from standby, with a fake torchrun and agent."""

import json
import os
import select
import socket
import subprocess
import textwrap
import uuid
from dataclasses import dataclass

from harness import DEADLINE_S, wait_for

from launchpad.probe.wire import CONFIG_VARIABLE, Channel
from launchpad.supervisor.agent.launch_config import PROBE_DIRECTORY

# A recording rank waits here, so that its plan can be requested.
SCRIPT_TAIL = """
import sys
if sys.stdin.read(1):
    print("END", flush=True)
    sys.stdin.read()
"""


@dataclass
class StandbyResult:
    output: str
    exit_code: int
    preloaded_modules: list[str]
    refusal: str | None  # why the preloading stopped
    invalidation: str | None  # why the rank did not use what it had preloaded


class StandbyRig:
    def __init__(self, directory, python):
        self.directory, self.python = directory, python
        self._address = f"launchpad-test-{uuid.uuid4().hex}"
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind("\0" + self._address)
        self._server.listen()
        self._server.settimeout(DEADLINE_S)
        self._channels, self._processes = [], []

    def write(self, name, source):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source) + SCRIPT_TAIL * (name == "train.py"))

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()
        for channel in self._channels:
            channel.socket.close()
            for descriptor in channel.pop_descriptors():
                os.close(descriptor)
        self._server.close()

    def run_without_probe(self, *arguments):
        return self._start_process(arguments, with_probe=False).communicate("", DEADLINE_S)[0]

    def record_plan(self):
        process = self._start_process(())
        channel = self._accept()
        channel.send(self._build_start_message((), record_imports=True))
        process.stdin.write("w")
        process.stdin.flush()
        assert "END\n" in iter(process.stdout.readline, "")
        channel.send({"kind": "imports", "known": None})
        plan = self._receive(channel, "imports")["plan"]
        process.communicate("", DEADLINE_S)
        return plan

    def run_from_standby(self, plan, before_start=lambda: None, arguments=()):
        process, steps, refusal = self._start_process(()), plan["steps"], plan["stopped"]
        preload_message = plan | {"kind": "warm", "user_files": list(plan["user_files"])}
        channel = self._accept()
        while steps:
            channel.send(preload_message | {"steps": steps, "command": self._build_command(())})
            reply = self._receive(channel, "warmed", "warm-failed")
            if reply["kind"] == "warmed":
                break
            steps, refusal, channel = steps[: reply["count"]], reply["reason"], self._accept()
        before_start()
        process.stdin.close()
        channel.send(self._build_start_message(arguments))
        message = self._receive(channel, "imports", "exiting")
        invalidation = message and message.get("plan", {}).get("invalid")
        if invalidation and self._has_reexecuted(process):
            self._accept().send(self._build_start_message(arguments))
        output, process.stdin = process.stdout.read(), None
        modules = [step["module"] for step in steps]
        return StandbyResult(output, process.wait(DEADLINE_S), modules, refusal, invalidation)

    def _has_reexecuted(self, process):
        def is_connecting():
            return bool(select.select([self._server], [], [], 0)[0])

        wait_for(lambda: is_connecting() or process.poll() is not None, "an exec or an exit")
        return is_connecting()

    def _build_command(self, arguments):
        return [self.python, "-u", "train.py", *arguments]

    def _build_start_message(self, arguments, record_imports=False):
        return {
            "kind": "go",
            "env": {},
            "settings": {},
            "cold": False,
            "record_imports": record_imports,
            "command": self._build_command(arguments),
            "args": list(arguments),
        }

    def _start_process(self, arguments, with_probe=True):
        environment = os.environ | {"PYTHONPATH": str(self.directory / "env/site-packages")}
        if with_probe:
            config = {"address": self._address, "rank": 0, "group": 0, "store": ("", 0)}
            config |= dict.fromkeys(("observe_only", "pass_local_rank", "shielded", "own_package"))
            environment[CONFIG_VARIABLE] = json.dumps(config | {"cwd": str(self.directory)})
            environment["PYTHONPATH"] = f"{PROBE_DIRECTORY / 'site'}:{environment['PYTHONPATH']}"
        process = subprocess.Popen(
            self._build_command(arguments),
            cwd=self.directory,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def _accept(self):
        connection, _ = self._server.accept()
        connection.settimeout(DEADLINE_S)
        self._channels.append(Channel(connection))
        self._receive(self._channels[-1], "probe")
        return self._channels[-1]

    @staticmethod
    def _receive(channel, *kinds):
        try:
            while True:
                for message in channel.receive():
                    if message["kind"] in kinds:
                        return message
        except EOFError, ConnectionResetError:
            return None
