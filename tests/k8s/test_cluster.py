"""Tests on a real cluster, as a user with only the roles of k8s/rbac.yaml. Slowest tests first."""

import json
import re

import pytest
import yaml
from harness import ROOT, Workspace, blame
from k8s.helpers import (
    ONE_POD_PER_NODE,
    PARTITIONED_NODE,
    SHORT_TOLERATION,
    Client,
    SubmittedJob,
    set_link_state,
    wait_for,
)

pytestmark = [pytest.mark.k8s, pytest.mark.timeout(600)]

SPECIAL_ARGUMENTS = [
    *("$(HOME)", "$$", "$$(HOME)", "a$", 'it\'s "so"', "two\nlines\n", "yes", "007", "1e3", "~"),
    *(
        "",
        " x ",
        "a: b #c",
        "{{ x }}",
        "--",
        "--gpus",
        "\\n",
        "é 漢 🚀\u2028",
        "<hidden:0>",
        "\t\r",
    ),
]
TOKEN = "hf_" + "s3cr3t$(HOME)$$" * 3


def list_pod_names(namespace):
    return sorted(pod["metadata"]["name"] for pod in namespace.get("pods"))


def test_job_recovers_from_each_fault_with_identical_weights(client, namespace, reference_weights):
    job = client.submit(
        "--nodes=2", "--gpus=8", "--nproc-per-node=1", "--hang-timeout=15", "--save-signal=USR1",
        "--max-restarts=1", "job.py",
    )  # fmt: skip
    follower = client.workspace.start("logs", "-f", "--rank=1", job.id)
    job.train_to(7, attempt=0)
    pods = list_pod_names(namespace)
    assert len({namespace.get_running_pod(index)["spec"]["nodeName"] for index in (0, 1)}) == 2

    job.write_file("fault", "kill")
    job.train_to(7, attempt=1)
    job.train_to(17, attempt=1)
    job.write_file("fault", "hang")
    job.train_to(17, attempt=2)
    assert list_pod_names(namespace) == pods

    job.train_to(27, attempt=2)
    first = namespace.get_running_pod(0)["metadata"]["name"]
    namespace.evict(namespace.get_running_pod(1))
    job.train_to(27, attempt=3)
    assert namespace.get_running_pod(0)["metadata"]["name"] == first

    job.train_to(38, attempt=3)
    second = namespace.get_running_pod(1)["metadata"]["name"]
    namespace.kubectl("delete", "pod", first, "--wait=false")
    job.train_to(38, attempt=4)
    assert namespace.get_running_pod(1)["metadata"]["name"] == second

    job.write_file("allowed", 60)
    assert not job.wait_for_end()["status"].get("failed")
    report = job.get_report()
    assert report["state"] == "succeeded"
    assert blame(report)[:2] == [("killed", [1]), ("rank-stalled", [1])]
    assert [cause for cause, _ in blame(report)[2:]] == ["preempted", "preempted", None]
    assert job.read_weights() == reference_weights

    # Both pods that `logs -f` read from were replaced. Steps 27 and 38 were saved on request.
    wait_for(lambda: follower.process.poll() is not None, "logs -f to end")
    assert follower.process.returncode == 0, follower.output
    lines = [line for line in follower.output.splitlines() if line.startswith(("attempt", "fini"))]
    expected_starts = [
        f"attempt {n} starts after step {s}" for n, s in enumerate((0, 5, 15, 27, 38))
    ]
    assert lines == [*expected_starts, "finished"]


def test_pod_on_a_partitioned_node_is_replaced(client, namespace, reference_weights):
    prefer = {
        "matchFields": [{"key": "metadata.name", "operator": "In", "values": [PARTITIONED_NODE]}]
    }
    preferred = [{"weight": 100, "preference": prefer}]
    patch = {
        "affinity": {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred},
            **ONE_POD_PER_NODE,
        },
        "tolerations": [SHORT_TOLERATION],
    }
    client.workspace.write("patch.yaml", yaml.safe_dump(patch))
    job = client.submit(
        "--nodes=2", "--service-account=launchpad", "--toleration=partition-test",
        "--pod-patch=patch.yaml", "job.py",
    )  # fmt: skip
    job.train_to(7, attempt=0)
    assert namespace.get_running_pod(0)["spec"]["nodeName"] == PARTITIONED_NODE
    survivor = namespace.get_running_pod(1)["metadata"]["name"]

    # The old pod 0 still has the volume, and its lock on the run.
    set_link_state(PARTITIONED_NODE, "down")
    try:
        job.train_to(7, attempt=1)
        assert namespace.get_running_pod(1)["metadata"]["name"] == survivor
        job.write_file("allowed", 60)
        report = wait_for(lambda: (r := job.get_report())["state"] == "succeeded" and r, "success")
        assert blame(report) == [("node-lost", []), (None, [])]  # the old pod 0 blamed rank 1
        assert job.read_weights() == reference_weights
        client.cli("cancel", job.id, check=True)
        assert namespace.list_objects() == []
    finally:
        set_link_state(PARTITIONED_NODE, "up")


def test_job_fails_after_the_pod_wait_timeout(client, namespace):
    client.workspace.write("patch.yaml", yaml.safe_dump({"affinity": ONE_POD_PER_NODE}))
    one_node = "--node-selector=kubernetes.io/hostname=node1"
    job = client.submit("--nodes=2", one_node, "--pod-wait=5", "--pod-patch=patch.yaml", "job.py")
    job.wait_for_end()
    assert re.search(
        r"failed.*\n  why: (node 1 did not join|waited 5 s for pod 0)", job.get_status()
    )


def test_user_error_fails_the_job_once_and_the_fixed_code_resumes(client, namespace):
    source = (client.workspace.path / "job.py").read_text()
    client.workspace.write("job.py", source.replace("torch.zeros(8),", "torch.zeroes(8),", 1))
    job = client.submit("--nodes=2", "job.py")
    status = job.wait_for_end()["status"]
    assert status["conditions"][-1]["reason"] == "PodFailurePolicy"
    events = namespace.get("events", "--field-selector=reason=SuccessfulCreate")
    assert len(events) == 2
    ended = [p["status"]["containerStatuses"][0]["state"] for p in namespace.get("pods")]
    fatal = [state["terminated"] for state in ended if state["terminated"]["exitCode"] == 1]
    assert fatal
    assert all("zeroes" in end["message"] and "job.py" in end["message"] for end in fatal)

    report = job.get_report()
    assert report["state"] == "failed"
    assert [cause for cause, _ in blame(report)] == ["user-error"]
    assert "zeroes" in client.cli("logs", job.id, check=True).stdout

    client.workspace.write("job.py", source)
    client.cli("resume", job.id, check=True)
    job.train_to(7, attempt=1)
    assert len(namespace.get("jobs")) == 1
    assert "cancelled" in client.cli("cancel", job.id, check=True).stdout
    assert namespace.list_objects() == []
    report = job.get_report()
    assert (report["state"], report["checkpoint"]["step"]) == ("cancelled", 5)
    assert namespace.list_objects() == []


def test_replacement_pod_diagnoses_an_oom_killed_container(client, namespace):
    # Equal requests and limits leave the processes' OOM scores low, so the script can pick PID 1.
    patch = {"containers": [{"name": "main", "resources": {"limits": {"cpu": "1"}}}]}
    patch["containers"][0]["resources"]["requests"] = {"cpu": "1"}
    client.workspace.write("patch.yaml", yaml.safe_dump(patch))
    job = client.submit(
        "--nproc-per-node=2", "--memory=1500M", "--no-standby", "--pod-patch=patch.yaml", "job.py"
    )
    job.train_to(7, attempt=0)
    job.write_file("fault", "oom")
    job.train_to(7, attempt=1)
    [dead] = namespace.get("pods", "--field-selector=status.phase=Failed")
    ended = dead["status"]["containerStatuses"][0]["state"]["terminated"]
    assert (ended["exitCode"], ended["reason"]) == (137, "OOMKilled")
    attempts = job.get_report()["attempts"]
    assert [attempt["cause"] for attempt in attempts] == ["host-oom", None]
    assert dead["metadata"]["name"] in json.dumps(attempts[0]["diagnosis"])


def test_rendered_manifests_run_and_another_client_adopts_the_run(client, namespace, tmp_path):
    namespace.kubectl("create", "secret", "generic", "team", "--from-literal=TEAM_KEY=open")
    rendered = client.cli(
        "render", "--on=k8s", "--env=PRICE=$(HOME) $$5", "--env=FROM_SHELL", "--secret=team",
        "--save-signal=USR1", "--nodes=2", "job.py", *SPECIAL_ARGUMENTS, "--hf-token", TOKEN,
        env={"FROM_SHELL": "a\nb"}, check=True,
    ).stdout  # fmt: skip
    namespace.kubectl("create", "-f", "-", input=rendered)
    [created_job] = namespace.get("jobs")
    assert "s3cr3t" not in json.dumps(created_job)
    pending_keys = re.findall(r'kubectl patch secret .*{"(\w+)": "VALUE"', rendered)
    values = dict(zip(pending_keys, ["<hidden:0>", TOKEN, "a\nb"], strict=True))
    patch = json.dumps({"stringData": values})
    namespace.kubectl("patch", "secret", created_job["metadata"]["name"], "-p", patch)
    (tmp_path / "other").mkdir()
    other = Client(Workspace(tmp_path / "other"), namespace)
    job = SubmittedJob(other, created_job["metadata"]["labels"]["launchpad/run"])
    job.train_to(7, attempt=0)
    observed = json.loads((job.work_directory / "seen-0.json").read_text())
    assert observed["args"] == [*SPECIAL_ARGUMENTS, "--hf-token", TOKEN]
    expected_env = {"PRICE": "$(HOME) $$5", "FROM_SHELL": "a\nb", "TEAM_KEY": "open"}
    assert expected_env.items() <= observed["env"].items()
    assert "LAUNCHPAD_SECRET" not in observed["env"]

    assert ": running" in other.cli("status", f"k8s:{namespace.name}/{job.id}", check=True).stdout
    assert "wait_for_permission" in other.cli("stacks", job.id, check=True).stdout
    assert "at step 7" in other.cli("checkpoint", job.id, check=True).stdout
    assert other.cli("logs", "--rank=0", "-n1", job.id).stdout == "attempt 0 starts after step 0\n"
    other.cli("cancel", job.id, check=True)
    assert namespace.list_objects() == ["secret/team"]


def test_client_without_the_code_resumes_a_failed_run(client, namespace, tmp_path):
    client.workspace.write("once.py", "import sys; print('got', sys.argv[1]); 1 / int(sys.argv[1])")
    job = client.submit("once.py", "0")
    job.wait_for_end()
    (tmp_path / "other").mkdir()
    other = Client(Workspace(tmp_path / "other"), namespace)
    other.cli("resume", f"k8s:{job.id}", "--", "2", check=True)
    assert "got 2" in other.cli("logs", "-f", job.id, check=True).stdout
    assert job.get_report()["state"] == "succeeded"


@pytest.mark.parametrize(
    ("option", "explanation"),
    [
        ("--gpus=9", "is Pending, as it cannot be scheduled: 0/3 nodes are available"),
        ("--image=localhost/absent:1", "cannot pull its image"),
        ("--launchpad-path=/opt/launchpad", "has no /opt/launchpad that can be run"),
        ("--secret=absent", 'cannot start: secret "absent" not found'),
        ("--run-as=2000", "uid 2000 cannot write to /data/launchpad"),
    ],
)
def test_status_explains_a_pod_that_does_not_run(client, namespace, option, explanation):
    job = client.submit(option, "--nproc-per-node=1", "job.py")
    wait_for(lambda: explanation in job.get_status(), job.get_status)
    client.cli("cancel", "--now", job.id, check=True)
    assert namespace.list_objects() == []


def test_rejected_submit_gives_the_reason_and_leaves_no_objects(client, namespace):
    def build_user_env(**credentials):
        return {
            "KUBECONFIG": namespace.write_kubeconfig(
                client.workspace.path / ".other", **credentials
            )
        }

    assert "may have expired" in client.submit_expecting_error(
        "job.py", env=build_user_env(token="stale")
    )
    forbidden = client.submit_expecting_error("job.py", env=build_user_env(account="launchpad"))
    assert 'cannot create resource "jobs"' in forbidden
    assert "k8s/rbac.yaml" in forbidden
    assert "no PersistentVolumeClaim lost" in client.submit_expecting_error(
        "--volume=lost:/lost", "job.py"
    )
    namespace.create(*namespace.build_claim("disk", namespace.data_directory, "ReadWriteOnce"))
    assert "cannot share it" in client.submit_expecting_error(
        "--volume=disk:/disk", "--nodes=2", "job.py"
    )
    assert "violates PodSecurity" in client.submit_expecting_error("--run-as=0", "job.py")
    client.workspace.write("patch.yaml", "nodeSelectors: {a: b}")
    assert "nodeSelectors" in client.submit_expecting_error("--pod-patch=patch.yaml", "job.py")

    # One pod fits the GPU quota. The Secret quota is exceeded only after the Job is created.
    limits = "--hard=requests.nvidia.com/gpu=12,secrets=1"
    namespace.kubectl("create", "quota", "small", limits)
    wait_for(lambda: namespace.get("quota")[0]["status"].get("used"), "the quota to count")
    quota_error = client.submit_expecting_error("--nodes=2", "--gpus=8", "job.py")
    assert "over a quota" in quota_error
    assert "requested: requests.nvidia.com/gpu=16" in quota_error
    assert "requested: secrets=1" in client.submit_expecting_error("job.py")

    assert namespace.list_objects() == []
    assert "there is no run yet" in client.cli("status").stderr


def test_job_owns_its_objects_and_waits_for_kueue(client, namespace):
    job = client.submit("--kueue-queue=research", "--nodes=2", "job.py")
    assert "waiting in Kueue's queue research" in job.get_status()
    kinds = sorted(name.partition("/")[0].partition(".")[0] for name in namespace.list_objects())
    assert kinds == ["job", "networkpolicy", "secret", "secret", "service"]
    namespace.kubectl("delete", "jobs", "--all")
    wait_for(lambda: not namespace.list_objects(), "the garbage collector")
    assert job.get_report()["state"] == "cancelled"


def test_default_and_example_manifests_pass_a_strict_dry_run(client, namespace):
    examples = ROOT / "k8s" / "examples"
    all_options = [
        *("--nodes=64", "--gpus=8", "--rdma=rdma/hca=2", "--pull-secret=pull", "--fs-group=5"),
        *("--node-selector=a/b=true", "--toleration=x=1:NoSchedule", "--toleration=y"),
        *("--secret=a", "--secret=b:/keys", "--secret=C=c/d", "--volume=data/007:/y:ro"),
        *("--priority-class=high", "--service-account=launchpad", "--kueue-queue=123"),
        *(f"--namespace={namespace.name}", "--job-name=7 Long.Name_" + "x" * 90, "--env=N=1"),
    ]
    large = {"LAUNCHPAD_CONFIG": str(examples / "launchpad.yaml"), "LAUNCHPAD_PROFILE": "large"}
    patches = [[f"--pod-patch={path}"] for path in examples.glob("*-patch.yaml")]
    texts = [(examples / "volume.yaml").read_text()]
    for options, env in [([], large), *((o, {}) for o in ([], all_options, *patches))]:
        command = ["render", "--on=k8s", *options, "job.py", *SPECIAL_ARGUMENTS]
        texts.append(client.cli(*command, env=env, check=True).stdout)
    strict = ("create", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-")
    for text in texts[1:]:
        response = namespace.kubectl(*strict, input=text)
        job, _ = json.JSONDecoder().raw_decode(response)
        args = job["spec"]["template"]["spec"]["containers"][0]["args"]
        assert args[-len(SPECIAL_ARGUMENTS) :] == [
            argument.replace("$", "$$") for argument in SPECIAL_ARGUMENTS
        ]
    namespace.kubectl(*strict, input=texts[0])
