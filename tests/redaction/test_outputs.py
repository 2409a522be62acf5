"""No output of launchpad holds a secret of the job, and the job receives the real values."""

import json
import shutil

import pytest
from harness import ROOT

from launchpad.errors import LaunchpadError
from launchpad.redaction import get_redactor, redact_event
from launchpad.schedulers.node_command import build_node_command, restore_hidden_arguments
from launchpad.schedulers.scheduler import load_scheduler
from launchpad.spec.load import dump_redacted, load_job, load_submission, register_secrets

KEY = "Zq7x91Kd4m02Lp83Vw65"
SCHEDULER_ARGUMENTS = {"slurm": [], "k8s": ["--image=image", "--volume=claim:/data"]}
LEAKING_SCRIPT = """
import os, sys
print(sys.argv[2], os.environ["HF_TOKEN"])
raise ValueError(f"invalid {sys.argv[2]}, {os.environ['HF_TOKEN']}, {sys.argv[4].split('=')[-1]}")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    get_redactor.cache_clear()
    yield
    get_redactor.cache_clear()


def render_job(scheduler, *arguments):
    command = [f"--on={scheduler}", *SCHEDULER_ARGUMENTS[scheduler], *arguments]
    _, spec, options = load_submission(command, {})
    register_secrets(spec, options)
    recorded = json.dumps([dump_redacted(spec), dump_redacted(options)])
    return load_scheduler(scheduler).render(spec, options) + recorded


@pytest.mark.parametrize("scheduler", SCHEDULER_ARGUMENTS)
@pytest.mark.parametrize(
    "arguments",
    [
        ["train.py", "--logger", f'{{"api_key": "{KEY}"}}'],
        ["--wrap", "--", "bash", "-c", f"python train.py --hf-token {KEY}"],
        [f"--env=AZURE_STORAGE_KEY={KEY}", "train.py"],
        [f"--env=HF_TOKEN={KEY}", f"--env=COPY={KEY}", "train.py", KEY],
        [f"--resume-with=--from {{checkpoint}} --token {KEY}", "train.py"],
    ],
)
def test_rendered_file_and_recorded_options_hold_no_secret(scheduler, arguments):
    assert KEY not in render_job(scheduler, *arguments)


@pytest.mark.parametrize("option", ["--job-name", "--modules", "--container-mounts", "--setup"])
def test_secret_in_an_option_that_sbatch_reads_is_refused(option):
    with pytest.raises(LaunchpadError, match="holds a secret") as caught:
        render_job("slurm", f"{option}=x-{KEY}", "train.py", "--token", KEY)
    assert KEY not in str(caught.value)


def test_secret_in_a_pod_patch_is_refused(tmp_path):
    patch = {"containers": [{"name": "sidecar", "env": [{"name": "HF_TOKEN", "value": KEY}]}]}
    (tmp_path / "patch.yaml").write_text(json.dumps(patch))
    with pytest.raises(LaunchpadError, match="holds a secret") as caught:
        render_job("k8s", "--pod-patch=patch.yaml", "train.py")
    assert KEY not in str(caught.value)


def test_reference_to_a_kubernetes_secret_is_recorded_for_resume():
    _, _, options = load_submission(["--on=k8s", "--secret=HF_TOKEN=team/hf", "train.py"], {})
    assert dump_redacted(options)["secret"] == ["HF_TOKEN=team/hf"]


def test_node_hides_an_argument_that_only_the_submitter_knew_as_a_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY)
    node = build_node_command(load_job(["train.py", f"--login={KEY}"], {}))
    assert KEY not in " ".join(node.arguments)
    monkeypatch.delenv("HF_TOKEN")
    get_redactor.cache_clear()
    spec = load_job(restore_hidden_arguments(node.arguments, dict(node.secret_env)), {})
    assert spec.args == (f"--login={KEY}",)
    assert dump_redacted(spec)["args"] == ["--login=<hidden>"]


def test_event_keeps_the_paths_that_a_resume_reads():
    path = f"/out/token={KEY}/last.pt"
    redacted = redact_event({"type": "checkpoint", "path": path, "reason": f"{path} is corrupt"})
    assert redacted["path"] == path
    assert KEY not in redacted["reason"]


def test_command_copied_from_a_report_is_refused():
    with pytest.raises(LaunchpadError, match="in place of a secret"):
        load_job(["train.py", "--hf-token", "<hidden>"], {})
    assert load_job(["train.py", "--think-token", "<hidden>"], {}).args[1] == "<hidden>"


def test_failed_run_keeps_secrets_out_of_records_and_reports(workspace):
    script = workspace.write("leak.py", LEAKING_SCRIPT)
    arguments = ("--api-key", f"Arg{KEY}", "--model_args", "pretrained=m,token=short-pw1")
    options = ("--max-restarts=0", "--no-standby", "--run-dir=runs")
    result = workspace.cli("run", *options, script, *arguments, env={"HF_TOKEN": f"Env{KEY}"})
    assert f"Arg{KEY} Env{KEY}" in result.stdout
    assert "ValueError: invalid <hidden>, <hidden>, <hidden>" in result.stderr
    files = filter(lambda path: path.is_file(), (workspace.path / "runs").rglob("*"))
    outputs = {path.name: path.read_text(errors="replace") for path in files}
    for command in ("status", "report", "report --json", "report --html=-", "diagnose runs"):
        outputs[command] = workspace.cli(*command.split(), check=True).stdout
    assert [name for name, text in outputs.items() if KEY in text or "short-pw1" in text] == []


def test_record_of_an_older_release_is_redacted_for_display(workspace):
    run = shutil.copytree(ROOT / "tests" / "records" / "format-1", workspace.path / "run")
    events = (run / "events.jsonl").read_text()
    (run / "events.jsonl").write_text(events.replace("a bad batch", f"a,token={KEY},b=1 {KEY}"))
    output = workspace.cli("report", run, "--json", check=True).stdout
    assert "a,token=<hidden>,b=1 <hidden>" in output
    assert KEY not in output


def test_diagnose_hides_a_secret_that_the_log_named_earlier(workspace):
    traceback = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n'
    log = workspace.write("job.log", f"+ train.py --token {KEY}\n{traceback}ValueError: {KEY}\n")
    output = workspace.cli("diagnose", log, check=True).stdout
    assert "ValueError: <hidden>" in output
    assert KEY not in output
