"""Run directories written by commit 7858e97 open and resume. See tests/records/README.md."""

import json
from pathlib import Path

import pytest
from harness import LAUNCHPAD, free_port
from recorded_runs import FINAL_WEIGHT, assert_resumed_to_success, extract_run

EXPECTED_CAUSES = {
    "plain": ["killed", "user-error", "user-error"],
    "lightning": ["user-error"],
    "wrapped": [None, "user-error"],
    "killed-leader": [None],
    "requeued": ["preempted", "preempted"],
}
# These depend on the current time or on the Slurm controller while a run is queued.
QUEUED_RUN_KEYS = ("scheduler", "goodput", "seconds")


def list_differences(expected, actual, path="report"):
    """Keys that only `actual` has are not differences."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        pairs = [(key, value, actual.get(key, "missing")) for key, value in expected.items()]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        pairs = zip(range(len(expected)), expected, actual, strict=True)
    else:
        return [] if expected == actual else [f"{path}: {expected!r} became {actual!r}"]
    return [line for key, *values in pairs for line in list_differences(*values, f"{path}.{key}")]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", EXPECTED_CAUSES)
def test_read_only_commands_show_the_entire_run(workspace, name):
    run = extract_run(name, workspace)
    workspace.env["PATH"] = str(Path(LAUNCHPAD[0]).parent)  # without Slurm's commands
    original_files = read_files(run.run_directory)

    def run_command(*arguments):
        return workspace.cli(*arguments, run.run_directory.name, check=True).stdout

    report, expected_report = json.loads(run_command("report", "--json")), run.original_report
    if name == "requeued":
        expected_report = {k: v for k, v in expected_report.items() if k not in QUEUED_RUN_KEYS}
    assert list_differences(expected_report, report) == []
    assert [attempt["cause"] for attempt in report["attempts"]] == EXPECTED_CAUSES[name]

    status = run_command("status")
    assert report["state"] in status and "(step 8)" in status
    text, page = run_command("report"), run_command("report", "--html=-")
    for attempt_number, cause in enumerate(EXPECTED_CAUSES[name]):
        assert f"attempt {attempt_number}: {cause or ''}" in text
        assert cause is None or cause in page
    assert "Host RAM per rank" in page

    assert "starts after step 0" in run.original_logs
    assert run_command("logs") == run.original_logs
    assert read_files(run.run_directory) == original_files


@pytest.mark.parametrize(
    ("name", "checkpoint_name"),
    [("plain", "out/step-8.pt"), ("lightning", "checkpoints/epoch=1-step=8.ckpt")],
)
def test_failed_run_resumes(workspace, name, checkpoint_name):
    run = extract_run(name, workspace)
    workspace.cli("resume", run.run_directory.name, check=True)
    report = assert_resumed_to_success(workspace, run, checkpoint_name)
    assert [attempt["cause"] for attempt in report["attempts"]] == [*EXPECTED_CAUSES[name], None]


def test_each_wrapped_job_resumes_from_its_own_checkpoint(workspace):
    run = extract_run("wrapped", workspace)
    path_variable = f"{Path(LAUNCHPAD[0]).parent}:{workspace.env['PATH']}"
    workspace.cli("resume", run.run_directory.name, env={"PATH": path_variable}, check=True)
    report = assert_resumed_to_success(workspace, run, "second/step-8.pt", "second")
    assert [attempt["resumed_step"] for attempt in report["attempts"]] == [None, None, 12, 8]
    log = workspace.cli("logs", "--attempt=2", run.run_directory, check=True).stdout
    assert "first starts after step 12" in log and f"first ends with weight {FINAL_WEIGHT}" in log


def test_run_of_two_nodes_resumes_after_its_leader_was_killed(workspace):
    run = extract_run("killed-leader", workspace)
    port, event_log = free_port(), run.run_directory / "events.jsonl"
    event_log.write_text(event_log.read_text().replace('_port": 12871', f'_port": {port}'))
    workspace.env["LAUNCHPAD_SECRET"] = "the secret of this test's job"
    node_options = ("--nnodes=2", "--node_rank=1", f"--master_port={port}")
    agent = workspace.launch(*node_options, "train.py", cwd=run.project_directory)
    workspace.cli("resume", run.run_directory.name, check=True)
    assert agent.process.wait(60) == 0
    report = assert_resumed_to_success(workspace, run, "out/step-8.pt")
    assert [attempt["cause"] for attempt in report["attempts"]] == ["node-lost", None]
    assert f"[rank 1] out ends with weight {FINAL_WEIGHT}" in agent.output
