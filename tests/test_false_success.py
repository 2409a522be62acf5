"""Under `launchpad run`, a restart that exits with 0 but skips work does not succeed."""

import re

import pytest
from harness import blame, middle_python, old_python

PRELUDE = """
import os, sys, torch
class Optimizer(torch.optim.Optimizer):
    def __init__(self):  # the base class's imports take seconds
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})
    def step(self):
        pass
optimizer = Optimizer()
is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
def train_and_save(step):
    optimizer.step()
    torch.save({"model": {"w": torch.ones(1)}, "optimizer": {"param_groups": []}, "step": step},
               "checkpoint.pt")
def load_step():
    return torch.load("checkpoint.pt")["step"] if os.path.exists("checkpoint.pt") else 0
"""
TRAINING_LOOP = """
for step in range(load_step() + 1, 4):
    train_and_save(step)
"""


def run_script(workspace, source, exit_code, *options):
    workspace.write("train.py", PRELUDE + source)
    run = workspace.launch("--no-standby", *options, "train.py")
    return run, run.finish(exit_code)


@pytest.fixture(params=["sys.monitoring", "sys.settrace"])
def python_options(request):
    return [f"--python={old_python()}"] if request.param == "sys.settrace" else []


def test_skipped_failing_line_fails_the_run_and_its_resume(workspace, python_options):
    source = TRAINING_LOOP + "    step < 3 or {}['accuracy']\n"
    run, report = run_script(workspace, source, 1, *python_options)
    assert blame(report) == [("user-error", [0]), (None, [])]
    assert re.match(r"attempt 0 failed with user-error at (\S+), .* skipped \1", report["reason"])
    command = re.search(r"to continue this run: launchpad (.*)", run.output)[1]
    resumed = workspace.cli(*command.split())
    assert (resumed.returncode, "had no step left" in resumed.stderr) == (1, True)


@pytest.mark.parametrize(("last_step", "exit_code"), [(5, 1), (7, 0)])
def test_line_that_failed_after_every_save_must_be_passed_once(workspace, last_step, exit_code):
    source = f"""
for step in range(load_step() + 1, {last_step} + 1):
    if step % 2:
        optimizer.step()
    else:
        train_and_save(step)
        {{6: "accuracy"}}[step]
"""
    _, report = run_script(workspace, source, exit_code, f"--python={old_python()}")
    assert [cause for cause, _ in blame(report)] == ["user-error", "user-error", None]


def test_transient_error_in_the_final_evaluation_is_retried(workspace, python_options):
    evaluation = """
def evaluate():
    if is_first_attempt:
        raise OSError("the validation set is unreachable")
evaluate()
"""
    _, report = run_script(workspace, TRAINING_LOOP + evaluation, 0, *python_options)
    assert blame(report) == [("user-error", [0]), (None, [])]


def test_explicit_sys_exit_failure_is_not_masked_by_a_restart(workspace):
    source = TRAINING_LOOP + "    step < 3 or sys.exit('the model diverged')\n"
    _, report = run_script(workspace, source, 1, f"--python={old_python()}")
    assert "had no step left" in report["reason"]


def test_kill_after_the_last_save_needs_no_further_step(workspace):
    source = TRAINING_LOOP + "    step < 3 or os.kill(os.getpid(), 9)\n"
    _, report = run_script(workspace, source, 0, f"--python={old_python()}")
    assert blame(report) == [("killed", [0]), (None, [])]


def test_skipping_an_existing_output_directory_fails_the_run(workspace):
    source = """
if os.path.exists("output"):
    sys.exit(0)
os.mkdir("output")
optimizer.step()
os.kill(os.getpid(), 9)
"""
    _, report = run_script(workspace, source, 1, f"--python={old_python()}")
    assert report["reason"].startswith("attempt 0 failed with killed")
    assert "ended after 0 optimizer steps" in report["attempts"][1]["rejection"]


def test_resume_from_an_untracked_format_succeeds(workspace):
    source = """
start = int(open("progress.db").read()) if os.path.exists("progress.db") else 0
for step in range(start + 1, 11):
    optimizer.step()
    with open("progress.db", "w") as file:
        file.write(str(step))
    if step == 8:
        raise OSError("a transient error")
"""
    _, report = run_script(workspace, source, 0, f"--python={middle_python()}")
    assert [attempt["steps"] for attempt in report["attempts"]] == [8, 2]


def test_deleted_output_is_restored_and_the_original_failure_is_reported(workspace):
    source = """
os.system("rm -f checkpoint.pt")
for step in range(1, 4):
    train_and_save(step)
raise OSError("a transient error")
"""
    run, report = run_script(workspace, source, 1, f"--python={old_python()}")
    assert "restored 1 file from before the restart: checkpoint.pt" in run.output
    assert "no checkpoint was changed" not in run.output
    assert report["reason"].startswith("attempt 0 failed with user-error")
    assert "resumed from" not in workspace.cli("report", check=True).stdout


def test_repeated_command_is_warned_and_the_failed_run_still_resumes(workspace):
    source = """
start = load_step() if "LAUNCHPAD_CHECKPOINT" in os.environ else 0
print("start", start)
for step in range(start + 1, 6):
    train_and_save(step)
    assert step != int(os.environ["FAIL_AT"])
"""
    workspace.write("train.py", PRELUDE + source)
    command = ("run", f"--python={old_python()}", "--max-restarts=0", "train.py")
    first = workspace.cli(*command, env={"FAIL_AT": "4"})
    resume_command = re.search(r"to continue this run: launchpad (.*)", first.stderr)[1]
    second = workspace.cli(*command, env={"FAIL_AT": "1"})
    assert f"failed after saving step 4; use `launchpad {resume_command}`" in second.stderr
    resumed = workspace.cli(*resume_command.split(), env={"FAIL_AT": "0"}, check=True)
    assert "start 4" in resumed.stdout
