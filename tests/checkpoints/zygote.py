"""Imports the heavy libraries once, under the real probe, and forks a rank for each request."""

import importlib
import json
import os
import runpy
import signal
import socket
import sys
import traceback

from launchpad.probe import checkpointing, torch_internals
from launchpad.probe.rank import Probe
from launchpad.probe.wire import Channel


class ForkedProbe(Probe):
    def initialize_rank(self, request, descriptor):
        self._pid = os.getpid()
        self._channel = Channel(socket.socket(fileno=descriptor))
        self.rank, self.settings = request["rank"], request["settings"]
        self.observe_only = request["observe_only"]
        self.address, self.agent_pid = request["address"], request["agent_pid"]
        self.start_listener([])


def run_rank(probe, request, descriptor):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir(request["cwd"])
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["env"])
    sys.argv = ["train.py", *request["args"]]
    probe.initialize_rank(request, descriptor)
    try:
        runpy.run_path("train.py", {"probe": probe}, "__main__")
        probe.send("finished")
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def main():
    control = socket.socket(fileno=int(sys.argv[1]))
    config = {"rank": 0, "observe_only": False, "cwd": ""}
    probe = ForkedProbe(Channel(socket.socket(socket.AF_UNIX)), config)
    checkpointing.install(probe)
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "scripts"))
    for module in sys.argv[2:]:
        importlib.import_module(module)
    optimizers = importlib.import_module("torch.optim.optimizer")
    torch_internals.count_optimizer_steps(optimizers, probe.count_step)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        data, descriptors, _, _ = socket.recv_fds(control, 1 << 20, 1)
        if not data:
            os.killpg(0, signal.SIGKILL)
        pid = os.fork()
        if not pid:
            control.close()
            run_rank(probe, json.loads(data), descriptors[0])
        os.close(descriptors[0])
        control.send(str(pid).encode())


if __name__ == "__main__":
    main()
