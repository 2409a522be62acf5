"""Pod replacement, Job status and log streaming, in states that are slow to reach on a cluster."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.job_environment import RunResult
from launchpad.schedulers.k8s import job_environment
from launchpad.schedulers.k8s.completion_index import CompletionIndex
from launchpad.schedulers.k8s.job_status import evaluate_job, is_stuck_terminating
from launchpad.schedulers.k8s.log_feed import LogFeed, send_logs

PAST_TIME, FUTURE_TIME = "2020-01-01T00:00:00Z", "2999-01-01T00:00:00Z"


def build_pod_env(run, name, failure_count=0, job_uid="uid-1"):
    settings = {"JOB_UID": job_uid, "NAME": name, "NODE": "gpu1", "FAILURES": str(failure_count)}
    settings |= {"JOB": "train", "WAIT_S": "60", "GRACE_S": "30", "LASTING": str(run)}
    variables = {f"LAUNCHPAD_POD_{key}": value for key, value in settings.items()}
    return {"LAUNCHPAD_RUN": str(run), "JOB_COMPLETION_INDEX": "1", **variables}


def build_pod(index, *conditions, deletion_time=None, terminated=None):
    metadata = {"name": f"train-{index}", "creationTimestamp": PAST_TIME}
    metadata["annotations"] = {"batch.kubernetes.io/job-completion-index": str(index)}
    state = {"terminated": terminated} if terminated else {"running": {}}
    status = {
        "phase": "Failed" if terminated else "Running",
        "conditions": [{"type": "ContainersReady", "status": "True"}, *conditions],
        "containerStatuses": [{"name": "main", "state": state}],
    }
    metadata |= {"deletionTimestamp": deletion_time} if deletion_time else {}
    return {"metadata": metadata, "spec": {"nodeName": "gpu1"}, "status": status}


def build_job(*conditions):
    return {
        "metadata": {"uid": "j"},
        "spec": {"completions": 2},
        "status": {"conditions": conditions},
    }


UNREADY = {"type": "Ready", "status": "False"}
TAINTED = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}


@pytest.mark.parametrize(
    ("marker", "failure_count", "job_uid", "cause"),
    [
        ("left", 0, "uid-1", None),
        ("signalled", 1, "uid-1", "preempted"),
        ("out-of-memory", 1, "uid-1", "host-oom"),
        ("killed", 1, "uid-1", "killed"),
        (None, 1, "uid-1", "host-oom"),
        (None, 0, "uid-1", "node-lost"),
        (None, 1, "uid-2", None),
    ],
)
def test_pod_infers_why_its_predecessor_ended(tmp_path, marker, failure_count, job_uid, cause):
    (tmp_path / "pods").mkdir()
    first = CompletionIndex(build_pod_env(tmp_path, "first"))
    assert not first.claim()
    if marker:
        first.write_marker(marker)
    env = build_pod_env(tmp_path, "second", failure_count, job_uid)
    assert CompletionIndex(env).claim() == (marker in (None, "signalled"))
    notice = job_environment.KubernetesJobEnvironment(env).explain_previous_termination(1, [])
    assert (notice and notice.cause) == cause
    assert first.find_successor()["pod"] == "second"


def test_predecessor_that_holds_its_lock_is_not_diagnosed_as_oom(tmp_path):
    (tmp_path / "pods").mkdir()
    first, second = (
        CompletionIndex(build_pod_env(tmp_path, "first")),
        CompletionIndex(build_pod_env(tmp_path, "second", 1)),
    )
    first.claim()
    assert first.try_lock()
    assert second.claim()
    assert not second.try_lock()
    assert second.read_predecessor_notice().cause == "node-lost"


@pytest.mark.parametrize(
    ("state", "code"), [("succeeded", 0), ("queued", 75), ("cancelled", 130), ("failed", 1)]
)
def test_only_success_exits_zero(tmp_path, monkeypatch, state, code):
    monkeypatch.setattr(job_environment, "TERMINATION_LOG", message := tmp_path / "message")
    message.touch()
    result = RunResult(state, "why", 0, diagnosis_text="é" * 5000)
    environment = job_environment.KubernetesJobEnvironment(build_pod_env(tmp_path, "p"))
    assert environment.finalize_node(1, result).exit_code == code
    assert message.read_text().startswith("why\n\né" if code else "")
    assert message.stat().st_size <= 4096


def test_checkpoint_outside_persistent_volumes_gives_a_warning(tmp_path):
    environment = job_environment.KubernetesJobEnvironment(build_pod_env(tmp_path / "data", "p"))
    assert environment.check_checkpoint_durability(str(tmp_path / "data" / "last.pt")) is None
    assert "will be lost" in environment.check_checkpoint_durability(
        str(tmp_path / "database" / "last.pt")
    )


@pytest.mark.parametrize(
    ("pod_object", "expected"),
    [
        (build_pod(0, UNREADY), False),
        (build_pod(0, deletion_time=FUTURE_TIME), False),
        # A pod on a live node, which is still saving.
        (build_pod(0, TAINTED, deletion_time=FUTURE_TIME), False),
        (build_pod(0, TAINTED, UNREADY, deletion_time=FUTURE_TIME), True),
        (build_pod(0, UNREADY, deletion_time=PAST_TIME), True),
        (build_pod(0, deletion_time=PAST_TIME, terminated={"exitCode": 75}), False),
    ],
)
def test_pod_is_stuck_only_if_no_kubelet_can_terminate_it(pod_object, expected):
    assert is_stuck_terminating(pod_object) == expected


def test_job_on_dead_nodes_is_explained_and_resumable():
    stuck = [build_pod(index, TAINTED, UNREADY, deletion_time=FUTURE_TIME) for index in (0, 1)]
    partial_status = evaluate_job(build_job(), [build_pod(0), stuck[1]])
    assert partial_status.state == "queued"
    assert "train-1 is stuck on gpu1" in partial_status.reason
    assert evaluate_job(build_job(), stuck).state == "failed"


def test_failed_job_reports_the_message_of_the_failing_pod():
    target = {"type": "FailureTarget", "status": "True", "message": "for pod team/train-1 failed"}
    pods = [
        build_pod(n, terminated={"exitCode": 1, "message": f"reason {n}\n\nscreen"}) for n in (0, 1)
    ]
    status = evaluate_job(build_job(target), pods)
    assert (status.state, status.reason) == ("failed", "reason 1")


def test_pod_creation_error_is_reported():
    event = {"involvedObject": {"uid": "j"}, "reason": "FailedCreate", "message": "exceeded quota"}
    reason = evaluate_job(build_job(), [build_pod(0)], [event]).reason
    assert reason == "1 of 2 pods cannot be created: exceeded quota"


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 300), st.booleans()), max_size=12))
def test_logs_are_complete_and_not_duplicated_after_stream_interruptions(
    tmp_path_factory, capsys, steps
):
    run_path = tmp_path_factory.mktemp("run")
    feed, received, written = LogFeed(str(run_path), 0, None, None), [], []
    attempt, unwritten = 0, b""

    def append(data):
        (run_path / f"attempt-{attempt}").mkdir(exist_ok=True)
        with (run_path / f"attempt-{attempt}" / "rank-0.log").open("ab") as log:
            log.write(data)

    def receive(cut):
        send_logs(feed.build_request(False))
        received.extend(feed.decode_output([capsys.readouterr().out.encode()[:cut]]))

    for split, cut, restarts in steps:
        written.append(f"línea {len(written)} 漢\n")
        append(unwritten + written[-1].encode()[:split])
        unwritten = written[-1].encode()[split:]
        receive(cut)
        if restarts:
            append(unwritten)
            attempt, unwritten = attempt + 1, b""
    append(unwritten)
    receive(None)
    assert "".join([*received, *feed.flush()]) == "".join(written)
    assert len(json.loads(feed.build_request(False))["offsets"]) <= 2
