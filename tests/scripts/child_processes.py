"""Starts children by each method, and records each child's state. It does not import torch."""

import ctypes
import json
import multiprocessing
import os
import subprocess
import sys


def write_view(label):
    probe_module = sys.modules.get("_launchpad_probe.rank")
    probe = probe_module and probe_module.Probe.current
    view = {
        "environment": dict(os.environ),
        "path": sys.path,
        "argv": sys.argv,
        "probe": probe and describe_probe(probe),
    }
    with open(label + ".json", "w") as file:
        json.dump(view, file)


def describe_probe(probe):
    reply = probe.call_from_child(
        "checkpoint-displace", 60, path=os.path.abspath("absent.pt"), how="remove", trained=0
    )
    return {
        "rank": probe.rank,
        "steps": probe.step_count,
        "is_child": probe.is_child_process,
        "has_settings": bool(probe.settings),
        "is_answered": reply is not None,
    }


def run_child(label, nested_method=None):
    write_view(label)
    if nested_method:
        start_child(nested_method, label + "-" + nested_method)


def start_child(method, label, nested_method=None):
    if method == "subprocess":
        subprocess.run([sys.executable, __file__, label], check=True)
        return
    child = multiprocessing.get_context(method).Process(
        target=run_child, args=(label, nested_method)
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def main():
    probe_module = sys.modules.get("_launchpad_probe.rank")
    if probe_module:
        probe_module.Probe.current.count_step()  # a wrapped process becomes a rank
    with open("rank-environment", "w") as file:
        json.dump(dict(os.environ), file)
    ctypes.CDLL(None).setenv(b"SET_BY_NATIVE_CODE", b"1", 1)
    for method in ("fork", "spawn", "forkserver", "subprocess"):
        for nested_method in ("spawn", "forkserver"):
            if probe_module:
                probe_module.Probe.current.count_step()
            if method == "fork" and nested_method == "forkserver":
                continue  # multiprocessing cannot share a fork server with a forked child
            start_child(method, method + "+" + nested_method, nested_method)
    script = [os.path.abspath(__file__)]
    subprocess.run([sys.executable, "-I", *script, "isolated"], check=True)
    for label, environment in (("no-variables", {}), ("empty-path", {"PYTHONPATH": ""})):
        subprocess.run([sys.executable, *script, label], env=environment, check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write_view(sys.argv[1])
    else:
        main()
