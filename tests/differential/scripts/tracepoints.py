"""Reports a training script's progress to the differential test, which answers with faults.

It opens no file and keeps no state, so launchpad observes nothing but the script's own behavior.
"""

import collections
import json
import multiprocessing
import os
import signal
import socket
import sys


def trace(location, step=0, **details):
    """Report that this rank has reached `location`, and inject the fault that the test returns."""
    message = {
        "location": location,
        "step": step,
        "rank": int(os.environ["RANK"]),
        "attempt": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
        "details": details,
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["TRACE_SOCKET"])
        connection.sendall(json.dumps(message).encode() + b"\n")
        with connection.makefile() as reader:
            fault_kind = reader.readline().strip()
    if fault_kind == "kill":
        if multiprocessing.current_process().name != "MainProcess":
            os.kill(os.getppid(), signal.SIGKILL)  # the rank that started this writer process
        os.kill(os.getpid(), signal.SIGKILL)
    if fault_kind == "exception":
        raise RuntimeError(f"injected fault at {location}")
    if fault_kind == "exit":
        sys.exit(1)


class _TraceOnPickle:
    def __init__(self, location, step):
        self.arguments = (location, step)

    def __reduce__(self):
        trace(*self.arguments)
        return collections.OrderedDict, ()


def trace_during_save(state, location, step):
    """Return `state` with a tracepoint that fires while it is serialized to the open file."""
    if location is None:
        return state
    if hasattr(state, "_metadata"):  # a model's state_dict, whose values must all be tensors
        state._metadata["tracepoint"] = _TraceOnPickle(location, step)
        return state
    return dict(state, tracepoint=_TraceOnPickle(location, step))
