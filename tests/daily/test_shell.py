"""Interactive use of the CLI: shell completion, help and color."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from harness import LAUNCHPAD, require, wait_for
from test_console import Terminal
from typer.testing import CliRunner

from launchpad import __version__
from launchpad.cli.completion import complete_line
from launchpad.cli.main import app
from launchpad.cli.run import ScriptCommand
from launchpad.spec.load import load_job, load_submission

ROOT_COMMAND = typer.main.get_command(app)
COMMANDS = {name: c for name, c in ROOT_COMMAND.commands.items() if not c.hidden}
RUN = "20270102-160455-120f3a1"
COLOR_SCRIPT = "#!/bin/sh\nprintf '\\033[31mred\\033[0m\\n'\n"


@pytest.fixture
def project(here):
    here.write(f".launchpad/{RUN}/events.jsonl", "")
    here.write(".launchpad/$(touch owned)/events.jsonl", "")
    here.write("my train.py", "")
    here.write("mydata/x", "")
    here.write("launchpad.yaml", "profiles: {debug: {gpus: 1}, prod: {gpus: 8}}")
    return here


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sta", "none stacks status"),
        ("po", "none"),
        ("--v", "none --version"),
        ("run ", "files"),
        ("run --metrics", "none --metrics-host --metrics-port"),
        ("run train.py --no-st", "none --no-standby"),
        ("run train.py --prof", "none"),
        ("run train.py --lr 1 --gp", "none"),
        ("run --gpus 2 train.py --max", "none"),
        ("run --gpus ", "none"),
        ("run --detach ", "files"),
        ("run --run-dir=", "folders"),
        ("run --profile ", "none debug prod"),
        ("run --part", "none"),
        ("wrap --re", "none --rerun --restart-from-scratch --resume-with"),
        ("wrap -- bash --", "files"),
        ("submit --on=", "none --on=k8s --on=slurm"),
        ("submit --on slurm train.py --p", "none --partition --pass-local-rank --python"),
        ("render --on k8s --pod-p", "none --pod-patch"),
        ("logs ", f"none {RUN}"),
        ("logs --rank ", "none"),
        ("logs ./", "folders"),
        ("clean --old", "none --older-than"),
        ("diagnose 'my t", "files"),
        ("completion z", "none zsh"),
        ("nonesuch --", "none"),
    ],
)
def test_completion_candidates(project, line, expected):
    path_kind, *rows = complete_line(ROOT_COMMAND, f"launchpad {line}").split("\n")
    assert " ".join([path_kind, *sorted(row.partition("\t")[0] for row in rows)]) == expected


@pytest.mark.parametrize(
    "shell", ["bash --norc", "zsh -f", "fish --no-config -C 'set fish_autosuggestion_enabled 0'"]
)
def test_tab_completion_in_a_real_shell(project, shell):
    name, terminal = shell.split()[0], Terminal()
    require(shutil.which(name), name)
    project.write("script", project.cli("completion", name, check=True).stdout)
    path = f"{Path(LAUNCHPAD[0]).parent}:{os.environ['PATH']}"
    project.start(
        launchpad=("setsid", "--ctty", *shlex.split(shell), "-i"),
        env={"PATH": path, "HOME": str(project.path), "TERM": "vt100"},
        start_new_session=False,
        **terminal.streams,
    )
    os.write(terminal.master, b"source ./script; touch ready\n")
    wait_for(
        lambda: terminal.read_screen() and (project.path / "ready").exists(), terminal.read_screen
    )
    for line, completed in [
        ("subm\t--on=sl\t--parti\t", "submit --on=slurm --partition"),
        ("run my\\ t\t--max-r\t", r"run my\ train.py --max-restarts"),
        ("run --run-dir=my\t", "run --run-dir=mydata/"),
        ("status \t", f"status {RUN}"),
    ]:
        os.write(terminal.master, f"\x15launchpad {line}".encode())
        terminal.wait_for(re.escape(f"launchpad {completed}"))
    assert not (project.path / "owned").exists()
    os.close(terminal.master)
    os.close(terminal.device)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_is_plain_and_has_examples_that_parse(project, name):
    help_text = CliRunner().invoke(app, [name, "--help"], prog_name="launchpad", color=True).output
    examples = re.findall(rf"(?m)^ +(?:.* \| )?launchpad {name}\b([^>|\n]*)", help_text)
    assert examples
    assert "\x1b" not in help_text
    for arguments in map(shlex.split, examples):
        if name in ("submit", "render"):
            load_submission(arguments, {})
        elif isinstance(COMMANDS[name], ScriptCommand):
            load_job(["--wrap"] * (name == "wrap") + arguments, {})
        else:
            COMMANDS[name].make_context(name, arguments)


def test_version(workspace):
    assert workspace.cli("--version", check=True).stdout == f"launchpad {__version__}\n"


@pytest.mark.parametrize(("no_color", "expected_color"), [("", "red"), ("1", "default")])
def test_color_is_used_on_a_terminal_unless_no_color_is_set(workspace, no_color, expected_color):
    workspace.write("red.sh", COLOR_SCRIPT).chmod(0o755)
    env = {"NO_COLOR": no_color, "TERM": "xterm"}
    for command in (["wrap", "--skip-checks=all", "--", "./red.sh"], ["logs"]):
        terminal = Terminal()
        assert workspace.start(*command, env=env, **terminal.streams).process.wait() == 0
        row = terminal.read_screen().split("\n").index("red")
        assert terminal.screen.buffer[row][0].fg == expected_color
        os.close(terminal.master)
        os.close(terminal.device)


def test_piped_output_has_no_escape_codes(workspace):
    workspace.write("red.sh", COLOR_SCRIPT).chmod(0o755)
    assert workspace.cli("run", "--no-python", "./red.sh", check=True).stdout.count("\x1b")
    for command in ("logs", "status", "report"):
        assert "\x1b" not in workspace.cli(command, check=True).stdout


def test_text_outside_the_locale_encoding_does_not_crash(workspace):
    ascii_env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    workspace.write("launchpad.yaml", "job_name: café")
    rendered = workspace.cli("render", "--on=slurm", "train.py", env=ascii_env, check=True)
    assert 'job-name="café"' in rendered.stdout
    workspace.write(".launchpad/漢/events.jsonl", "")
    result = workspace.cli("clean", "--older-than=0", env={"PYTHONIOENCODING": "latin-1"})
    assert ".launchpad/\\u6f22" in result.stdout
