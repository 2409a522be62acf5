"""Runs the commands of docs/quickstart.md, and compares their output with the page."""

import re
import shutil
import sys
from pathlib import Path

from harness import EXAMPLE, ROOT, blame, wait_for

from launchpad.record.lookup import list_runs_in
from launchpad.record.report import build_report

# A `sh` block, and the `text` block with its expected output, if one follows directly.
STEP_PATTERN = re.compile(r"```sh\n(.*?)```(?:\s*```text\n(.*?)```)?", re.S)
STEP_SEPARATOR = "--- end of step ---"


def assert_output_contains(output, expected_output):
    """Each expected line must occur, in order. `...` matches any text within a line."""
    remaining_lines = iter(output.splitlines())
    for expected_line in expected_output.splitlines():
        pattern = ".*".join(map(re.escape, expected_line.strip().split("...")))
        assert any(re.fullmatch(pattern, line.strip()) for line in remaining_lines), (
            f"expected {expected_line!r} in:\n{output}"
        )


def test_quickstart_commands_kill_a_rank_and_resume(workspace):
    steps = STEP_PATTERN.findall((ROOT / "docs" / "quickstart.md").read_text())
    assert sum(bool(expected_output) for _, expected_output in steps) >= 2
    (workspace.path / "examples").mkdir()
    shutil.copy(EXAMPLE, workspace.path / "examples")
    script = "".join(f"{commands}echo '{STEP_SEPARATOR}'\n" for commands, _ in steps)

    result = workspace.cli(
        script,
        launchpad=("bash", "-euc"),
        env={"PATH": f"{Path(sys.executable).parent}:{workspace.env['PATH']}"},
        check=True,
    )

    outputs = result.stdout.split(STEP_SEPARATOR)[:-1]
    for (_, expected_output), output in zip(steps, outputs, strict=True):
        assert_output_contains(output, expected_output)
    (run_directory,) = list_runs_in(workspace.path / ".launchpad")
    wait_for(lambda: not run_directory.is_live(), "the run to end")
    report = build_report(run_directory)
    assert (report["state"], blame(report)) == ("cancelled", [("killed", [1]), (None, [])])
    assert report["attempts"][1]["resumed_step"] >= 25
    workspace.wait_until_no_processes()
