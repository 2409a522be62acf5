"""End-to-end recovery: a rank fails, is diagnosed, and training resumes to the same weights."""

import gzip
import os
import re
import signal
import socket
import zipfile

import pytest
from harness import EXAMPLE, TOY, blame, old_python

EXPECTED_FINAL_LINE = "finished with 17.50792694091797"


def test_the_example_ends_bit_identical_after_a_kill_a_crash_and_a_hang(launch, workspace):
    options = (
        "--gpus=3",
        "--hang-timeout=6",
        "--steps=400",
        "--save-every=10",
        "--width=16",
        "--context=16",
    )
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("this compares CPU ranks")
    baseline = launch(EXAMPLE, "--no-standby", *options, "--out=undisturbed")
    baseline.finish()
    assert "no GPU, so the job runs as 3 CPU ranks" in baseline.output

    run = launch(EXAMPLE, *options)
    run.wait_for_event("standby", state="warming")
    save_count = len(run.events("checkpoint"))
    run.wait(lambda: len(run.events("checkpoint")) > save_count, "another checkpoint")
    for rank in range(3):  # else the job ends before its standby is ready
        run.kill_rank(rank, number=signal.SIGSTOP)
    run.wait_for_standby()
    for attempt, signal_number in enumerate((signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP)):
        run.wait_for_event("checkpoint", attempt=attempt)
        run.kill_rank(attempt, attempt, signal_number)
    report = run.finish()
    assert blame(report) == [
        ("killed", [0]),
        ("native-crash", [1]),
        ("rank-stalled", [2]),
        (None, []),
    ]
    assert report["attempts"][1]["resumed_from"] == str(workspace.path / "out/checkpoint.pt")
    weights_pattern = re.compile(r"done, with weights (\w+)")
    assert weights_pattern.search(run.output)[1] == weights_pattern.search(baseline.output)[1]


def test_the_rank_that_raised_is_blamed_with_its_traceback(launch):
    run = launch(TOY, "--nproc-per-node=2", "--no-standby", "--fault=raise")
    report = run.finish()
    assert blame(report) == [("user-error", [1]), (None, [])]
    assert 'raise ValueError("a bad batch")' in report["attempts"][0]["diagnosis"]["traceback"]
    assert report["attempts"][0]["steps_lost"] == 1
    assert "attempt 1 starts after step 5" in run.output
    assert EXPECTED_FINAL_LINE in run.output


@pytest.mark.parametrize("pinned", ["", "gzip.registry = Trainer"])
def test_rank_that_raises_flushes_and_closes_its_files(workspace, pinned):
    workspace.write(
        "files.py",
        f"""
        import atexit, gzip, zipfile
        class Trainer:
            def fit(self):
                self.me, self.log = self, open("in-a-cycle", "w")
                self.log.write("kept")
                local = gzip.open("local.gz", "wt")
                local.write("kept")
                1 / 0
        archive = zipfile.ZipFile("global.zip", "w")
        archive.writestr("name", "kept")
        atexit.register(print, "the exit handler ran")
        {pinned}
        Trainer().fit()
        """,
    )
    assert "the exit handler ran" in workspace.cli("run", "files.py").stdout
    assert (workspace.path / "in-a-cycle").read_text() == "kept"
    assert gzip.decompress((workspace.path / "local.gz").read_bytes()) == b"kept"
    assert zipfile.Path(workspace.path / "global.zip", "name").read_text() == "kept"


def test_exited_rank_is_blamed_instead_of_its_peers(launch):
    run = launch(TOY, "--nproc-per-node=3", "--max-restarts=0", "--fault=exit", "--fault-rank=2")
    assert run.finish(exit_code=1)["attempts"][0]["ranks"] == [2]


def test_a_shell_script_restarts_with_the_checkpoint_in_its_environment(launch, workspace):
    wrapper = workspace.write(
        "train.sh",
        f"""\
        #!/bin/sh
        echo "shell of attempt $TORCHELASTIC_RESTART_COUNT has '$LAUNCHPAD_CHECKPOINT'"
        timeout 300 "$VIRTUAL_ENV/bin/python" -u {TOY} "$@"
        """,
    )
    wrapper.chmod(0o755)
    run = launch("--nproc_per_node", "2", "--no-python", wrapper, "--hold-at=7")
    run.wait_for_standby()
    assert "attempt 1" not in run.output
    run.kill_rank(1)
    run.wait_for_output("holding in attempt 1")
    (workspace.path / "go").touch()
    assert blame(run.finish()) == [("killed", [1]), (None, [])]
    assert f"[rank 1] shell of attempt 1 has '{workspace.path}/checkpoint.pt'" in run.output
    assert EXPECTED_FINAL_LINE in run.output


@pytest.mark.parametrize("spelling", ["--local_rank", "--local-rank"])
def test_pass_local_rank_supports_both_spellings(workspace, spelling):
    workspace.write(
        "options.py",
        f"""
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("{spelling}", type=int)
        """,
    )
    workspace.write(
        "old.py", "from options import parser\nprint('local', parser.parse_args().local_rank)"
    )
    result = workspace.cli("run", "old.py", "--nproc-per-node=2", "--pass-local-rank", check=True)
    assert "local 1" in result.stdout


def test_torchrun_log_flags_are_supported(workspace):
    workspace.write(
        "say.py",
        "import os, sys\nprint('out', os.environ['ROLE_NAME'])\nprint('err', file=sys.stderr)",
    )
    flags = (
        "--log-dir=logs",
        "-r",
        "0:1",
        "--tee=1:3",
        "--role=trainer",
        "--local-ranks-filter=0,1",
    )
    result = workspace.cli("run", *flags, "say.py", env={"PET_NPROC_PER_NODE": "3"}, check=True)
    assert result.stdout == "[trainer1]:out trainer\n"
    assert sorted(re.findall(r"\[rank \d\] err", result.stderr)) == ["[rank 0] err", "[rank 1] err"]
    files = {
        f"{f.parent.name}/{f.name}": f.read_text() for f in workspace.path.glob("logs/**/*.log")
    }
    assert files == {
        "0/stdout.log": "out trainer\n",
        "1/stdout.log": "out trainer\n",
        "1/stderr.log": "err\n",
    }


def test_script_can_create_its_own_tcp_store(workspace):
    with socket.socket() as test_socket:
        test_socket.bind(("127.0.0.1", 0))
        port = test_socket.getsockname()[1]
    workspace.write(
        "own.py",
        f"""
        import os, torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    workspace.cli("run", "own.py", "--nproc-per-node=2", check=True)


def test_observe_only_diagnoses_but_does_not_restart(launch):
    run = launch(TOY, "--nproc-per-node=2", "--observe-only", "--fault=kill")
    assert blame(run.finish(exit_code=1)) == [("killed", [1])]
    assert run.events("standby") == []


def test_python_3_7_with_torch_1_12_is_supervised_and_restarted(launch, workspace):
    options = ("--nproc-per-node=2", f"--python={old_python()}", "--hang-timeout=5")
    run = launch(
        TOY, *options, "--hold-at=7", "--fault=hang", "--fault-step=12", "--fault-attempts=2"
    )
    run.wait_for_standby()
    run.kill_rank(0)
    run.wait_for_output("holding in attempt 1")
    (workspace.path / "go").touch()
    report = run.finish()
    assert blame(report) == [("killed", [0]), ("rank-stalled", [1]), (None, [])]
    assert report["attempts"][1]["from_standby"]
    assert report["attempts"][0]["steps"] == 6
    assert "rank 0 waits in all_reduce at" in run.output
    assert run.output.count("capability flight-recorder is lost") == 1
    assert EXPECTED_FINAL_LINE in run.output


def test_restart_does_not_overwrite_a_checkpoint_saved_by_another_program(launch, workspace):
    script = workspace.write(
        "train.sh",
        """\
        #!/bin/sh
        mkdir -p out && echo "attempt $TORCHELASTIC_RESTART_COUNT" > out/checkpoint.pt
        kill -9 $$
        """,
    )
    script.chmod(0o755)
    run = launch("--no-python", script)
    assert "--checkpoint-dir" in run.finish(exit_code=1)["reason"]
    assert (workspace.path / "out/checkpoint.pt").read_text() == "attempt 0\n"
