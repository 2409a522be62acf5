"""FSDP and torch.compile give the same results under launchpad and under torchrun."""

import re

from harness import SCRIPTS, blame, plain_torchrun

SCRIPT = SCRIPTS / "sharded_or_compiled.py"


def find_line(prefix, output):
    return re.search(rf"{prefix} .*", output)[0]


def run_under_torchrun(workspace, *args):
    return plain_torchrun(SCRIPT, *args, cwd=workspace.path / "torchrun", env=workspace.env)


def test_fsdp_ends_with_the_same_weights_after_a_confirmed_deadlock(launch, workspace):
    expected = run_under_torchrun(workspace, "--fsdp")
    run = launch("--nproc-per-node=2", SCRIPT, "--fsdp", "--faults", "mismatch")
    report = run.finish()
    assert [cause for cause, _ in blame(report)] == ["collective-mismatch", None]
    assert report["attempts"][1]["resumed_step"] == 3
    assert find_line("weights", run.output) == find_line("weights", expected)


def test_a_long_compile_is_not_a_hang_and_the_probe_adds_no_graph(launch, workspace):
    compile_arguments = ("--compile=eager", "--compile-optimizer")
    expected = run_under_torchrun(workspace, *compile_arguments)
    run = launch(
        "--nproc-per-node=2",
        "--idle-timeout=1",
        "--no-standby",
        SCRIPT,
        *compile_arguments,
        "--slow-compile=4",
    )
    assert blame(run.finish()) == [(None, [])]
    assert "compiling slowly" in run.output
    for prefix in ("weights", "graphs"):
        assert find_line(prefix, run.output) == find_line(prefix, expected)
