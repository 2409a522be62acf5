"""Ordinary scripts under `launchpad run`, with no option but the rank count."""

import re
import signal
from pathlib import Path

import pytest
from harness import DEADLINE_S, old_python, plain_torchrun

SCRIPTS = Path(__file__).with_name("scripts")
FRAMEWORKS = ["torch", "dcp", "lightning", "transformers", "accelerate", "mmengine"]


def parse_weights(output):
    return re.findall(r"weights ([0-9a-f]{40})", output)


def parse_steps(output, attempt):
    return [int(step) for step in re.findall(rf"attempt {attempt} step (\d+) at", output)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_cold_and_standby_restarts_end_with_the_same_weights(workspace, framework):
    script = SCRIPTS / f"with_{framework}.py"
    run = workspace.launch("--nproc-per-node", 2, script, env={"HOLD": "8", "DIE": ",13"})
    run.wait_for_output("attempt 0 step 8 ")
    run.wait_for_standby()
    run.kill_rank(1)
    run.finish()

    started = run.events("attempt-started")
    assert [event["resumed_step"] for event in started] == [None, 5, 10]
    assert started[1]["from_standby"]
    assert not run.events("standby", state="ready", attempt=1)  # so attempt 2 did its own imports
    assert [event["step"] for event in run.events("checkpoint-resumed")] == [5, 10]
    assert (parse_steps(run.output, 1), parse_steps(run.output, 2)) == (
        [*range(6, 14)],
        [*range(11, 21)],
    )
    uninterrupted = plain_torchrun(script, cwd=workspace.path / "uninterrupted", env=workspace.env)
    assert parse_weights(run.output) == parse_weights(uninterrupted) != []
    assert not list(workspace.path.rglob(".launchpad-*"))


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_trainers_save_on_request_and_on_sigterm(workspace, framework):
    call = {
        "lightning": "fit(10**6, default_root_dir='out', enable_checkpointing=False, logger=False)",
        "transformers": "train(steps=10**6, save_steps=10**6)",
    }[framework]
    workspace.write("train.py", f"from with_{framework} import *\n{call}")
    options = ["--nproc-per-node", 2, "--no-standby", "--shutdown-timeout", DEADLINE_S]
    run = workspace.launch(*options, "train.py", env={"PYTHONPATH": str(SCRIPTS)})
    run.wait_for_output("attempt 0 step 3 ")

    output = workspace.cli("checkpoint", check=True).stdout
    (first,) = run.events("checkpoint")
    assert output == f"saved {first['path']} at step {first['step']}\n"
    run.wait_for_output(f"attempt 0 step {first['step'] + 2} ")
    run.process.send_signal(signal.SIGTERM)
    run.finish(exit_code=128 + signal.SIGTERM)
    _, second = run.events("checkpoint")
    assert second["step"] > first["step"]
    assert Path(second["path"]).exists()


def test_plain_script_saves_on_its_save_signal(workspace):
    options = ["--nproc-per-node", 2, "--no-standby", "--save-signal", "USR1"]
    run = workspace.launch(*options, SCRIPTS / "with_torch.py", env={"HOLD": "7"})
    run.wait_for_output("attempt 0 step 7 ")
    request = workspace.start("checkpoint")
    run.wait_for_event("save-requested", possible=True)
    (workspace.path / "go").touch()
    assert request.process.wait(DEADLINE_S) == 0
    run.finish()
    assert request.output.endswith("out/last.pt at step 7\n")


def test_script_that_cannot_resume_is_stopped_with_its_checkpoint_intact(workspace):
    script = (
        (SCRIPTS / "with_torch.py").read_text().replace('"--resume"', '"--init", dest="resume"')
    )
    workspace.write("train.py", script)
    env = {"PYTHONPATH": str(SCRIPTS), "HOLD": "13"}
    run = workspace.launch("--nproc-per-node", 2, "--no-standby", "train.py", env=env)
    run.wait_for_output("attempt 0 step 13 ")
    refused = workspace.cli("checkpoint")
    assert (refused.returncode, "--save-signal" in refused.stderr) == (1, True)
    saved = (workspace.path / "out/last.pt").read_bytes()
    run.kill_rank(0)
    assert run.finish(exit_code=1)["state"] == "failed"
    assert "--resume-with" in run.output
    assert (workspace.path / "out/last.pt").read_bytes() == saved
    assert "not running" in workspace.cli("checkpoint").stderr

    option = ["--resume-with", "--init {checkpoint}"]
    resumed = workspace.cli("resume", *option, env={"PYTHONPATH": str(SCRIPTS)}, check=True)
    assert parse_steps(resumed.stdout, 2) == [*range(11, 21)]


def test_old_python_keeps_a_checkpoint_that_is_rotated_before_the_save(workspace):
    workspace.write(
        "train.py",
        """
        import glob, os, pickle, training_utils, torch
        assert pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove]
        model = training_utils.create_network()
        optimizer = torch.optim.Adam(model.parameters())
        saved = [torch.load(path)["step"] for path in glob.glob("*.pt")]
        for step in range(max(saved, default=0) + 1, 5):
            optimizer.step()
            for old in glob.glob("*.pt"):
                os.remove(old)
            with open(f"ckpt_{step}.pt", "wb") as file:
                training_utils.on_step(step)
                torch.save({"model": model.state_dict(), "step": step}, file)
        """,
    )
    options = ["--python", old_python(), "--no-standby"]
    run = workspace.launch(*options, "train.py", env={"PYTHONPATH": str(SCRIPTS), "DIE": "3"})
    run.finish()
    assert parse_steps(run.output, 1) == [3, 4]
