"""The probe in the child processes of a rank, for each start method."""

import json
import subprocess
import sys

import pytest
from harness import SCRIPTS, blame, middle_python, old_python

from launchpad.probe.children import runs_sitecustomize

SCRIPT = SCRIPTS / "child_processes.py"
# The rank's step count when it starts each child. A grandchild's label continues its parent's.
EXPECTED_STEPS = {
    "fork+spawn": 2,
    "spawn+spawn": 4,
    "spawn+forkserver": 5,
    "forkserver+spawn": 6,
    "forkserver+forkserver": 7,
    "subprocess+spawn": 8,
    "subprocess+forkserver": 9,
    "no-variables": 9,
    "empty-path": 9,
}


def read_views(directory):
    """Each child's view, with its environment reduced to the differences from the rank's."""
    rank_environment = json.loads((directory / "rank-environment").read_text())
    views = {path.stem: json.loads(path.read_text()) for path in directory.glob("*.json")}
    for label, view in views.items():
        if label not in ("no-variables", "empty-path"):
            view["environment"] = view["environment"].items() ^ rank_environment.items()
    return views


@pytest.mark.parametrize(
    ("command", "get_python"),
    [
        ("run", lambda: sys.executable),
        ("run", middle_python),
        ("run", old_python),
        ("wrap", lambda: sys.executable),
    ],
    ids=["run", "run-middle", "run-old", "wrap"],
)
def test_children_inherit_the_probe_and_see_no_difference(workspace, command, get_python):
    python, reference_directory = get_python(), workspace.path / "reference"
    reference_directory.mkdir()
    subprocess.run([python, SCRIPT], cwd=reference_directory, env=workspace.env, check=True)
    options = ("--python", python, "--no-standby") if command == "run" else ("--", python)
    assert blame(workspace.start(command, *options, SCRIPT).finish()) == [(None, [])]

    views, expected_views = read_views(workspace.path), read_views(reference_directory)
    probes = {label: view.pop("probe") for label, view in views.items()}
    assert not any(view.pop("probe") for view in expected_views.values())
    assert views == expected_views
    assert probes.pop("isolated") is None
    assert len(probes) == 14
    for label, probe in probes.items():
        steps = EXPECTED_STEPS.get(label) or EXPECTED_STEPS[label.rpartition("-")[0]]
        flags = dict.fromkeys(("is_child", "has_settings", "is_answered"), True)
        assert probe == {"rank": 0, "steps": steps, **flags}, label


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train.py -I", True),
        ("-u -m module -S", True),
        ("-uc code -E", True),
        ("-W Ignore -XInt train.py", True),
        ("- -I", True),
        ("-I train.py", False),
        ("-uE train.py", False),
        ("-W ignore -S -c code", False),
        ("--check-hash-based-pycs always -Sm module", False),
    ],
)
def test_only_interpreter_flags_disable_sitecustomize(arguments, expected):
    assert runs_sitecustomize(arguments.split()) is expected


def test_wrap_blames_a_killed_rank_that_a_fork_server_started(workspace):
    script = workspace.write(
        "train.py",
        """
        import os, signal, time
        import torch.distributed as dist
        import torch.multiprocessing

        def train(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGUSR2)  # only its exit code names this signal
            time.sleep(3600)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(train, nprocs=2, start_method="forkserver")
        """,
    )
    run = workspace.start("wrap", "--max-restarts=0", "--", sys.executable, script)
    assert blame(run.finish(1)) == [("killed", [1])]
    assert "SIGUSR2" in run.output
