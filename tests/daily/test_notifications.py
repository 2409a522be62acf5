"""Notifications, sent to servers on loopback."""

import base64
import io
import json
import sys
import tarfile
import time

import pytest
from daily.inbox import SECRET, Inbox, files_with_secret
from harness import TOY, blame

from launchpad.code_snapshot.submission import snapshot_for_submission
from launchpad.diagnosis.result import Diagnosis
from launchpad.errors import LaunchpadError
from launchpad.monitoring.notification_sender import NotificationSender
from launchpad.monitoring.notifier import Notifier
from launchpad.record.lookup import create_run
from launchpad.record.writer import RunWriter
from launchpad.schedulers.k8s.manifests import build_manifests
from launchpad.schedulers.slurm.batch_script import build_batch_script
from launchpad.spec.load import dump_redacted, load_job, load_submission

URL = f"json://127.0.0.1:1/{SECRET}"
LEAKING_SCRIPT = """
import os, sys
if not os.path.exists("go"):
    raise ValueError(f"cannot log in with {sys.argv[2]} or {os.environ['WANDB_API_KEY']}")
"""


def test_restart_and_end_are_notified_despite_failing_endpoints(launch, workspace, inbox):
    with Inbox(hangs=True) as hanging, Inbox(status=500) as broken:
        run = launch(
            *("--notify", hanging.url, f"--notify={inbox.url}", "--nproc-per-node=2"),
            *(
                "--hang-timeout=2",
                "--no-standby",
                TOY,
                "--fault=hang",
                "--hold-at=9",
                "--fault-step=7",
            ),
            env={"LAUNCHPAD_NOTIFY": broken.url},
        )
        run.wait_for_output("holding in attempt 1")
        run.wait(lambda: inbox.messages and hanging.messages, "a notification")
        for process in workspace.processes():
            assert SECRET not in str(process.cmdline())
            assert process.pid == run.process.pid or SECRET not in str(process.environ())
        (workspace.path / "go").touch()
        assert blame(run.finish()) == [("rank-stalled", [1]), (None, [])]
    assert inbox.titles == ["toy.py restarts: rank-stalled on rank 1", "toy.py succeeded"]
    assert "toy.py:" in inbox.messages[0]["message"]
    assert f"launchpad report {run.folder.id}" in inbox.messages[0]["message"]
    assert run.output.count("URL 1 of 3 did not accept a notification") == 1
    assert "URL 2 of 3 timed out" in run.output
    assert files_with_secret(workspace.path) == []


def test_notification_is_redacted_and_resume_reloads_the_url(workspace, inbox):
    config = workspace.write("launchpad.yaml", f"profiles:\n  night:\n    notify: {inbox.url}")
    script, env = workspace.write("train.py", LEAKING_SCRIPT), {"WANDB_API_KEY": "0123abcd4567"}
    workspace.cli("run", "--profile=night", script, "--token", "hunter2222", env=env)
    (message,) = inbox.messages
    assert (message["title"], message["type"]) == (
        "train.py failed: user-error on rank 0",
        "failure",
    )
    assert "ValueError: cannot log in with <hidden> or <hidden>" in message["message"]
    assert "hunter2" not in str(message)

    resume_arguments = ("--", "--token", "hunter2222")
    assert workspace.cli("resume", *resume_arguments, env=env).returncode == 1
    assert len(inbox.messages) == 2
    config.unlink()
    assert "--notify none" in workspace.cli("resume", *resume_arguments).stderr
    (workspace.path / "go").touch()
    workspace.cli("resume", f"--notify={inbox.url}", *resume_arguments, check=True)
    assert inbox.titles[2:] == ["train.py succeeded"]
    assert files_with_secret(workspace.path) == []


@pytest.mark.parametrize("command", [["run"], ["submit", "--on=slurm"]])
def test_invalid_url_is_rejected_without_being_printed(workspace, command):
    result = workspace.cli(*command, f"--notify=slak://{SECRET}/x", TOY)
    assert result.returncode == 2
    assert "URL 1 of 1 is not one that apprise understands" in result.stderr
    assert SECRET not in result.stderr
    assert not (workspace.path / ".launchpad").exists()


def test_without_apprise_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(LaunchpadError) as caught:
        NotificationSender([URL])
    assert "pip install apprise" in caught.value.fix


def test_urls_are_read_from_options_environment_and_configuration(here):
    def load_urls(*flags, **env):
        return load_job([*flags, "train.py"], env).notify

    here.write("launchpad.yaml", "notify:\n  - a://1\n  - b://2?to=x,y")
    assert load_urls("--notify=c://3") == ("a://1", "b://2?to=x,y", "c://3")
    assert load_urls(LAUNCHPAD_NOTIFY="c://3, d://4\ne://5\r\n") == ("c://3", "d://4", "e://5")
    assert load_urls("--notify=none") == ()
    spec = load_job([f"--notify={URL}", "train.py", "--webhook", URL, "--notify", "yes"], {})
    assert SECRET not in json.dumps(dump_redacted(spec))
    assert dump_redacted(spec)["args"][-1] == "yes"


@pytest.mark.parametrize(
    "url_option", [f"--notify={URL}", f"--env=LAUNCHPAD_NOTIFY={URL}", "--nodes=1"]
)
def test_a_submission_carries_the_url_only_as_a_secret(here, url_option):
    here.write("train.py", "")
    here.write("launchpad.yaml", f"notify: {URL}")
    _, spec, options = load_submission(["--on=slurm", url_option, "train.py"], {})
    script = build_batch_script(spec, options)
    assert SECRET not in script.text
    assert script.secrets == {"LAUNCHPAD_NOTIFY": URL}
    run_directory = create_run(None)
    snapshot_for_submission(spec, run_directory)
    assert files_with_secret(run_directory.path) == []

    arguments = ["--on=k8s", "--image=x", "--volume=v:/data", url_option, "train.py"]
    _, spec, options = load_submission(arguments, {})
    rendered = build_manifests(spec, options, "run-1", {}, with_secrets=False)
    assert SECRET not in rendered.text
    assert base64.b64encode(URL.encode()).decode() not in rendered.text
    code = base64.b64decode(rendered.parse_objects()[-1]["data"]["part-00"])
    with tarfile.open(fileobj=io.BytesIO(code)) as archive:
        assert archive.getnames() == ["train.py"]
    job, _, _, secret, _ = build_manifests(spec, options, "run-1", {}).parse_objects()
    assert base64.b64decode(secret["data"]["LAUNCHPAD_NOTIFY"]).decode() == URL
    assert SECRET not in json.dumps(job)


def test_slurm_job_that_fails_before_the_supervisor_starts_is_notified(workspace, inbox):
    env = {"SLURM_JOB_ID": "7", "LAUNCHPAD_NOTIFY": inbox.url, "PATH": "/nonexistent"}
    assert workspace.cli("batch", "--", "/bin/false", env=env).returncode == 1
    assert inbox.titles == ["Slurm job 7 failed"]


class NotifierHarness:
    """A Notifier with a fake clock. This object also acts as its NotificationSender."""

    def __init__(self, monkeypatch):
        self.now, self.sent = 1e9, []
        monkeypatch.setattr(time, "time", lambda: self.now)
        self.writer = RunWriter(create_run(None))
        self.writer.record("run-started")
        self.restart_supervisor()

    def restart_supervisor(self):
        earlier_events = self.writer.run_directory.read_all_events()
        self.notifier = Notifier(self, self.writer, "train.py", earlier_events, (), print)

    def send(self, message):
        self.sent.append(message)

    def collect_errors(self, timeout_s=None):
        return ()

    def record_event(self, type, **fields):
        self.writer.record(type, **fields)
        self.notifier.handle_event(
            {"type": type, "time": self.now, "attempt": self.writer.attempt, **fields}
        )

    def advance_clock(self, seconds):
        self.now += seconds
        self.notifier.send_due(120)


@pytest.fixture
def notifier_harness(here, monkeypatch):
    notifier_harness = NotifierHarness(monkeypatch)
    yield notifier_harness
    notifier_harness.writer.close()


@pytest.mark.parametrize("is_requeued", [False, True])
def test_crash_loop_is_rate_limited_and_every_failure_is_counted(notifier_harness, is_requeued):
    for attempt in range(240):  # for four hours
        notifier_harness.writer.attempt = attempt
        notifier_harness.record_event(
            "attempt-ended", diagnosis=Diagnosis("gpu-oom", (3,)).to_json()
        )
        notifier_harness.record_event("decision", action="restart", reason="it gained progress")
        if is_requeued:
            notifier_harness.notifier.send_final("queued", "again")
            notifier_harness.restart_supervisor()
        notifier_harness.advance_clock(60)
    notifier_harness.notifier.send_final("cancelled", "by hand")
    assert 8 <= len(notifier_harness.sent) <= 12
    assert notifier_harness.sent[-1].title == "train.py cancelled"
    counts = [m.body.partition(" failures since")[0].split("\n")[-1] for m in notifier_harness.sent]
    assert sum(int(count) if count.isdecimal() else 1 for count in counts) == 240


def test_stall_is_notified_only_if_it_persists(notifier_harness):
    notifier_harness.record_event("stall", text="no progress for 30 s: rank 0 is evaluating")
    notifier_harness.writer.write_live_status(stall=None)
    notifier_harness.advance_clock(200)
    notifier_harness.record_event("stall", text="no progress for 30 s: rank 1 sleeps")
    notifier_harness.writer.write_live_status(stall="rank 1 sleeps")
    notifier_harness.advance_clock(100)
    assert notifier_harness.sent == []
    notifier_harness.advance_clock(30)
    notifier_harness.advance_clock(3600)
    assert [(m.title, "rank 1 sleeps" in m.body) for m in notifier_harness.sent] == [
        ("train.py is stalled", True)
    ]
