"""Rendering of the sbatch script: directives, quoting, secrets and site templates."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, require
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.errors import LaunchpadError
from launchpad.schedulers.node_command import restore_hidden_arguments
from launchpad.schedulers.slurm import batch_script as batch_script
from launchpad.spec.load import load_job, load_submission

pytestmark = pytest.mark.usefixtures("project")

EXAMPLES = ROOT / "slurm" / "examples"
SPECIAL_TOKENS = [
    *" \t\n\r'\"$`\\%#!~*?;&|<>(){}[]=,-",
    "é",
    "\u2019",
    "\udcff",
    "\x1b",
    "$(id)",
    "%j",
    "a",
]
text = st.lists(st.sampled_from(SPECIAL_TOKENS), max_size=8).map("".join)


@pytest.fixture(autouse=True)
def _use_short_command(monkeypatch):
    monkeypatch.setattr(batch_script, "get_launchpad_command", lambda: ["launchpad"])


def render_script(*arguments):
    _, spec, options = load_submission(["--on=slurm", *arguments], {})
    return batch_script.build_batch_script(spec, options)


def run_shellcheck(*scripts):
    require(shutil.which("shellcheck"), "shellcheck")
    for index, script in enumerate(scripts):
        Path(f"{index}.sh").write_bytes(os.fsencode(script))
    files = [f"{index}.sh" for index in range(len(scripts))]
    result = subprocess.run(["shellcheck", *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_script_matches_recorded_output(project):
    arguments = (
        "--nodes 2 --gpus 8 --gpu-type h100 --memory 900G --time 36h --partition gpu --account lab "
        "--qos high --constraint ib&fast --sbatch=--exclusive --modules cuda/12.4,gcc --env A=1"
    )
    script = render_script(
        *arguments.split(), "--setup=source ~/env/bin/activate", "train.py", "--lr", "3e-4"
    )
    recorded = Path(__file__).with_name("recorded.sbatch").read_text()
    assert script.text.replace(str(project), "/home/me/project") == recorded


def test_examples_pass_shellcheck(project):
    shutil.copy(EXAMPLES / "launchpad.yaml", project)
    debug, full, pyxis = (
        render_script(f"--profile={p}", "t.py") for p in ("debug", "full", "container")
    )
    assert "no-requeue" in debug.directives and "requeue" not in debug.directives
    assert full.directives["gpus-per-node"] == "h100:8" and "SAVE_TIME=600s" in full.text
    assert "--container-image=/shared/images/train.sqsh" in pyxis.text
    assert f"--container-mounts={project}:{project},/shared/datasets:/shared/datasets" in pyxis.text
    site = render_script(f"--template={EXAMPLES / 'site.sbatch.jinja'}", "--profile=full", "t.py")
    assert site.directives.keys() - full.directives.keys() == {"switches"}
    assert "NCCL_SOCKET_IFNAME=ib0\nmodule load" in site.text
    apptainer = render_script("--apptainer=x.sif", "--gpus=1", "t.py")
    assert "apptainer exec --nv --bind" in apptainer.text
    special = render_script(
        "--env=A=$b", "t.py", "--token=x", *SPECIAL_TOKENS, "".join(SPECIAL_TOKENS), "~/x", "a\\"
    )
    run_shellcheck(*(script.text for script in (debug, full, pyxis, site, apptainer, special)))


ARGUMENT_RECORDER = f"""#!{sys.executable} -IS
import json, os, sys
json.dump([sys.argv[1:], os.getcwd(), dict(os.environ)], sys.stdout)
"""


@settings(max_examples=60)
@given(text.filter(str.strip), text, st.lists(text, max_size=5), text)
def test_special_characters_survive_bash_quoting(project, directory_name, script, args, value):
    with tempfile.TemporaryDirectory() as scratch:
        recorder = Path(scratch, "launchpad")
        recorder.write_text(ARGUMENT_RECORDER)
        recorder.chmod(0o755)
        cwd = Path(scratch).resolve() / directory_name
        cwd.mkdir()
        os.chdir(cwd)
        try:
            rendered = render_script(
                f"--env=NOTE={value}",
                f"--checkpoint-dir=./{directory_name}x",
                "--",
                f"{script}.py",
                *args,
            )
        except LaunchpadError as error:
            assert "\udcff" in directory_name + value + script + "".join(args), error
            return
        finally:
            os.chdir(project)
        assert "\r" not in rendered.text  # sbatch rejects DOS line endings
        Path(scratch, "job").write_bytes(os.fsencode(rendered.text))
        env = {"PATH": scratch, **rendered.secrets}
        result = subprocess.run(
            ["/bin/bash", Path(scratch, "job"), "/run"], env=env, capture_output=True
        )
        arguments, actual_cwd, actual_env = json.loads(result.stdout)
        spec = load_job(
            restore_hidden_arguments(arguments[arguments.index("run") + 1 :], actual_env),
            actual_env,
        )
    assert (spec.script, spec.args) == (f"{script}.py", tuple(args))
    assert (actual_cwd, actual_env["NOTE"], actual_env["LAUNCHPAD_RUN"]) == (
        str(cwd),
        value,
        "/run",
    )
    assert spec.checkpoint_dir == cwd / f"{directory_name}x"


@given(text)
def test_job_name_is_quoted_or_rejected(name):
    try:
        rendered = render_script(f"--job-name={name}", "t.py")
    except LaunchpadError as error:
        assert "--job-name cannot be" in str(error)
        assert not name.strip() or not name.isprintable()
    else:
        assert rendered.directives["job-name"] == name
        assert rendered.text.count("\n") == render_script("t.py").text.count("\n")


def test_secrets_are_passed_in_the_environment():
    rendered = render_script(
        "--env=HF_TOKEN=one", "--setup=export MY_TOKEN=$(cat t)", "t.py", "--api-key", "two"
    )
    assert rendered.secrets == {"HF_TOKEN": "one", "LAUNCHPAD_HIDDEN_0": "two"}
    assert "=one" not in rendered.text and "two" not in rendered.text


@pytest.mark.parametrize(
    ("line", "dropped"),
    [
        ("--gres=gpu:a100:2", "gpus-per-node"),
        ("--mem-per-gpu=10G", "mem"),
        ("--cpus-per-gpu 3", "cpus-per-task"),
        ("--exclusive", "cpus-per-task"),
    ],
)
def test_user_directive_replaces_generated_directive(line, dropped):
    default_directives = render_script("--gpus=2", "--memory=1G", "t.py").directives
    overridden_directives = render_script(
        "--gpus=2", "--memory=1G", f"--sbatch={line}", "t.py"
    ).directives
    assert default_directives.keys() - overridden_directives.keys() == {dropped}


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--sbatch=--array=0-3"], "share one run"),
        (["--sbatch=-N 4"], "own --nodes"),
        (["--sbatch=--hold --no-kill"], "does not requeue"),
        (["--sbatch=--comment=it's"], "no closing quotation"),
        (["--sbatch=--hold\nrm x"], "one line"),
        (["--setup=export WANDB_API_KEY=hunter2"], "holds a secret"),
        (["--setup=hf auth login --token hunter2"], "holds a secret"),
        (["--container=docker://me:hunter2@host/image"], "holds a secret"),
        (["--gpus=all"], "a number of GPUs"),
        (["--gpu-type=h100"], "a number of GPUs"),
        (["--time=5m", "--signal-lead-time=5m"], "must be shorter"),
        (["--container=a", "--apptainer=b"], "only one"),
        (["--template=missing"], "no template"),
    ],
)
def test_invalid_options_are_rejected(options, expected_error):
    with pytest.raises(LaunchpadError) as error:
        render_script(*options, "t.py")
    message = f"{error.value} {error.value.fix}"
    assert expected_error in message and "hunter2" not in message


def test_site_template_accepts_bom_and_crlf_and_reports_errors(project):
    template = project / "site.jinja"
    template.write_bytes(b"\xef\xbb\xbf#!/bin/bash\r\n{{ command | words }}\r\n")
    assert render_script("--template=site.jinja", "t.py", "a b").text == "#!/bin/bash\nt.py 'a b'\n"
    for content, expected_error in [
        ("#!/bin/bash\n{{ nope }}", "line 2: 'nope' is undefined"),
        ("#!/bin/bash\n\n{% if %}", "line 3"),
        ("echo", "lacks #!"),
    ]:
        template.write_text(content)
        with pytest.raises(LaunchpadError, match=expected_error):
            render_script("--template=site.jinja", "t.py")
