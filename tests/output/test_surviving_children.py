"""Child processes outlive a successful script, as under torchrun, and are otherwise killed."""

import subprocess
import sys

import pytest
from harness import free_port, wait_for

SCRIPT = """
import os, subprocess, sys, time
WAIT = "until test -e go; do sleep 0.05; done"
rank = os.environ.get("RANK", "0")
if sys.argv[1] == "detached":
    upload = f"{WAIT}; touch uploaded-{rank}"
    subprocess.Popen(upload, shell=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    os.system(f"({WAIT}; touch copied-{rank}) > /dev/null 2>&1 &")
else:
    os.system(f"({WAIT}; echo late stdout; echo late stderr >&2) &")
    subprocess.Popen(f"{WAIT}; echo own session", shell=True, start_new_session=True)
print("script done")
if sys.argv[1] == "cancelled":
    time.sleep(600)
sys.exit(sys.argv[1] == "failed")
"""


def create_arguments(workspace, command, mode):
    script = workspace.write("upload.py", SCRIPT)
    if command == "run":
        return ("run", "--max-restarts=0", script, mode)
    torchrun = f"{sys.executable} -m torch.distributed.run --master-port={free_port()}"
    return ("wrap", "--skip-checks=all", "--", "sh", "-c", f"{torchrun} {script} {mode}")


def wait_for_exit(run):
    wait_for(lambda: run.process.poll() is not None, lambda: run.output, timeout_s=60)
    assert run.process.returncode == 0, run.output


@pytest.mark.parametrize("command", ["run", "wrap"])
def test_children_write_to_the_inherited_streams_after_launchpad_exits(workspace, command):
    run = workspace.start(*create_arguments(workspace, command, "attached"), stdout=subprocess.PIPE)
    wait_for_exit(run)
    assert "child processes keep running" in run.output
    assert run.events("run-ended")[0]["time"] - run.events("ranks-started")[0]["time"] < 25
    (workspace.path / "go").touch()
    with run.process.stdout as pipe:
        assert sorted(pipe.read().splitlines()) == [b"late stdout", b"own session", b"script done"]
    workspace.wait_until_no_processes()
    assert run.output.endswith("late stderr\n")


def test_children_with_their_own_streams_survive_on_every_node_and_hold_no_pipe(workspace):
    script = workspace.write("upload.py", SCRIPT)
    options = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    runs = [
        workspace.launch(
            *options, f"--node-rank={node_rank}", script, "detached", stdout=subprocess.PIPE
        )
        for node_rank in range(2)
    ]
    for run in runs:
        with run.process.stdout as pipe:
            assert pipe.read() == b"script done\n"
        wait_for_exit(run)
    (workspace.path / "go").touch()
    workspace.wait_until_no_processes()
    created_names = sorted(path.name for path in workspace.path.glob("*ed-[01]"))
    assert created_names == ["copied-0", "copied-1", "uploaded-0", "uploaded-1"]


@pytest.mark.parametrize(("command", "mode"), [("run", "failed"), ("wrap", "cancelled")])
def test_children_are_killed_unless_the_run_succeeds(workspace, command, mode):
    run = workspace.start(*create_arguments(workspace, command, mode))
    if mode == "cancelled":
        run.wait_for_output("script done")
        run.process.terminate()
    run.finish(exit_code=1 if mode == "failed" else 143)
    assert workspace.processes() == []


def test_save_that_a_child_has_begun_completes_after_launchpad_exits(launch, workspace):
    script = workspace.write(
        "background_save.py",
        """
        import os, time, torch

        class Delayed:
            def __reduce__(self):
                open("saving", "w").close()
                while not os.path.exists("go"):
                    time.sleep(0.05)
                return int, (7,)

        torch.save({"step": 1}, "last.pt")
        if not os.fork():
            torch.save({"step": Delayed()}, "last.pt")
            torch.save({"step": 8}, "next.pt")
            states = (torch.load(name, weights_only=False) for name in ("last.pt", "next.pt"))
            print("steps", *(state["step"] for state in states))
            os._exit(0)
        while not os.path.exists("saving"):
            time.sleep(0.05)
        """,
    )
    run = launch(script)
    wait_for_exit(run)
    (workspace.path / "go").touch()
    workspace.wait_until_no_processes()
    assert run.output.endswith("steps 7 8\n")
