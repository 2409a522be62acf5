"""A suggested command works when it is pasted into a shell."""

import re
import shlex
import shutil

from harness import ROOT


def parse_suggestion(text):
    return shlex.split(re.search(r"launchpad ((?:report|resume) [^`\n]+)", text)[1])


def test_suggestion_for_a_run_outside_the_index_gives_its_quoted_path(workspace):
    run = shutil.copytree(ROOT / "tests" / "records" / "format-1", workspace.path / "my run's copy")
    for output in (workspace.cli("stacks", run).stderr, workspace.cli("top", run).stdout):
        report = workspace.cli(*parse_suggestion(output), cwd="/", check=True)
        assert "run my run's copy" in report.stdout


def test_resume_suggests_the_recorded_arguments_around_a_secret(workspace):
    script = workspace.write("fail.py", "import sys\nsys.exit(sys.argv[2:] != ['new', 'a b'])")
    workspace.cli("run", "--max-restarts=0", "--no-standby", script, "--hf-token", "old", "a b")
    suggestion = parse_suggestion(workspace.cli("resume").stderr)
    assert "held a secret" in workspace.cli(*suggestion).stderr
    workspace.cli(*(argument.replace("<hidden>", "new") for argument in suggestion), check=True)
