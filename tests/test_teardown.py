"""A rank's teardown runs every finalizer, loses no output and does not fail a successful rank."""

import gzip
import sys
import zipfile

import pytest
from harness import SCRIPTS, blame, old_python, plain_torchrun

LATE_GLOO_SCRIPT = SCRIPTS / "late_gloo_worker.py"

LIBRARY = """
log = open("library.log", "a")
log.me = log
class Registry:
    held = []
"""

SCRIPT = """
import gc, gzip, os, time
import torch, library

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
torch.optim.SGD([torch.zeros(1)], lr=1).step()

class Trainer:
    def __init__(self, name):
        self.me, self.name = self, name
    def __del__(self):
        with gzip.open(self.name, "wt") as file:
            file.write("finalized in attempt " + attempt)

class Writer:
    def __init__(self):
        self.file, self.write = os.open("held", os.O_WRONLY | os.O_CREAT), os.write
    def __del__(self):
        self.write(self.file, b"finalized")

while not os.path.exists("go-" + attempt):
    time.sleep(0.05)
print("frozen:", gc.get_freeze_count() > 10000)
if attempt == "1":
    trainer = Trainer("global-cycle.gz")
    library.log.write("kept")
    raise ValueError("a bad batch")
library.Registry.held.append(Writer())
"""


def test_standby_rank_objects_are_finalized_after_exception_and_normal_exit(launch, workspace):
    workspace.write("env/site-packages/library.py", LIBRARY)
    env = {"PYTHONPATH": str(workspace.path / "env/site-packages")}
    run = launch(workspace.write("train.py", SCRIPT), env=env)
    run.wait_for_standby(0)
    run.kill_rank(0)
    run.wait_for_standby(1)
    for attempt in (1, 2):
        (workspace.path / f"go-{attempt}").touch()
    assert blame(run.finish()) == [("killed", [0]), ("user-error", [0]), (None, [])]
    assert run.output.count("frozen: True") == 2
    written = gzip.decompress((workspace.path / "global-cycle.gz").read_bytes())
    assert written == b"finalized in attempt 1"
    assert (workspace.path / "library.log").read_text() == "kept"
    assert (workspace.path / "held").read_text() == "finalized"


@pytest.mark.parametrize("args", [(), ("--ddp",)], ids=["abort", "deadlock"])
@pytest.mark.parametrize("command", [("run",), ("wrap", "--", sys.executable)], ids=["run", "wrap"])
def test_late_gloo_worker_does_not_fail_a_finished_rank(workspace, command, args):
    single_rank_env = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    run = workspace.start(
        *command, LATE_GLOO_SCRIPT, *args, env=single_rank_env if "wrap" in command else {}
    )
    assert blame(run.finish()) == [(None, [])]


def test_late_gloo_worker_does_not_abort_the_torchrun_baseline(tmp_path):
    assert plain_torchrun(LATE_GLOO_SCRIPT, cwd=tmp_path).count("finished") == 2


@pytest.mark.parametrize(
    "open_statement",
    [
        "archive = ZipFile.__new__(ZipFile); gc.collect(0); archive.__init__('a.zip', 'w')",
        "file = open('a.zip', 'wb'); gc.collect(); archive = ZipFile(file, 'w'); del file",
    ],
    ids=["file-younger-than-writer", "file-older-than-writer"],
)
def test_failed_rank_closes_a_file_after_its_writer(workspace, open_statement):
    script = f"""
        import gc
        from zipfile import ZipFile
        def fit():
            archive.writestr("name", "kept")
            1 / 0
        {open_statement}
        fit()
    """
    workspace.cli("run", workspace.write("train.py", script))
    assert zipfile.Path(workspace.path / "a.zip", "name").read_text() == "kept"


def test_a_rank_that_raises_prints_no_leak_report_and_loses_no_output(workspace):
    script = """
        import ctypes, os, torch

        class Logger:
            def __del__(self, write=os.write):
                write(2, b"from a finalizer\\n")

        torch.optim.SGD([torch.zeros(1)], lr=1)  # loads triton, which uses nanobind
        torch.kept_by_a_library = Logger()
        libc, text = ctypes.CDLL(None), ctypes.c_char_p(b"from a C exit handler")
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.perror, ctypes.c_void_p(libc.strdup(text)), None)
        raise RuntimeError("injected failure")
    """
    run = workspace.launch("--max-restarts=0", workspace.write("train.py", script))
    run.finish(1)
    assert "nanobind" not in run.output
    assert "[rank 0] from a finalizer" in run.output
    assert "[rank 0] from a C exit handler" in run.output


def test_the_import_recorder_keeps_no_module_alive_at_exit(workspace):
    script = """
        import sys, torch

        def main():
            torch.optim.SGD([torch.zeros(1)], lr=1).step()
            sys.exit(0)

        main()
    """
    run = workspace.launch("--python", old_python(), workspace.write("train.py", script))
    run.finish()
    assert "Exception ignored" not in run.output  # torch 1.12's finalizers need their globals
