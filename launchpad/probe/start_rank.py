"""torchrun's worker command: connects to the agent, then execs the user's command.

It runs as `python -I -S start_rank.py ADDRESS`, so that none of the job's code runs here.
"""

from __future__ import annotations

import importlib
import os
import resource
import signal
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import wire
else:
    sys.path.append(os.path.dirname(os.path.abspath(__file__)))
    wire = importlib.import_module("wire")

_EXEC_FAILED_EXIT_CODE = 127


def main(address: str) -> None:
    if os.getpgrp() != os.getpid():  # torchrun does this itself from torch 2.2
        os.setsid()
    channel = wire.Channel.connect(address)
    parent_death_pipe = wire.create_parent_death_pipe()
    # Descriptors 1 and 2 are torchrun's --redirects files, if any. The agent writes to them.
    channel.send({"kind": "rank", "rank": int(os.environ["RANK"])}, [parent_death_pipe, 1, 2])
    os.close(parent_death_pipe)
    start_message = channel.wait_for_messages()[0]
    for target, pipe in enumerate(channel.descriptors, 1):
        os.dup2(pipe, target)
    for python_ignored_signal in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(python_ignored_signal, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, wire.SCHEDULER_SIGNALS)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (start_message["open_files"], hard_limit))
    command = start_message["command"]
    try:
        os.execvpe(command[0], command, {**os.environ, **start_message["env"]})
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(_EXEC_FAILED_EXIT_CODE)


if __name__ == "__main__":
    main(sys.argv[1])
