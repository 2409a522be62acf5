"""Real faults in real ranks under `launchpad run`."""

import json
import subprocess
from pathlib import Path

import pytest
from harness import LAUNCHPAD, blame, memory_cgroup, old_python, require

FAULTY = Path(__file__).with_name("scripts") / "faulty.py"
RESUME_OPTIONS = ("--resume-with", "--resume {checkpoint}")
NO_RESTARTS = ("--max-restarts", 0)


@pytest.fixture
def launch_fault(launch):
    def launch_fault(fault, *options, **launch_options):
        return launch(
            "--nproc-per-node", 2, "--no-standby", *options, FAULTY, fault, **launch_options
        )

    return launch_fault


def build_setup_command(setup):
    return ("sh", "-c", f'{setup} && exec "$@"', "sh", *LAUNCHPAD)


def get_last_diagnosis(run):
    return " ".join(run.output[run.output.rindex("Cause:") :].split())


def find_location(comment):
    lines = FAULTY.read_text().splitlines()
    return f"faulty.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(comment))}"


def test_nan_that_causes_unused_parameters_is_reported_with_their_names(launch_fault):
    run = launch_fault("nan-dropped")
    assert blame(run.finish(1)) == [("unused-parameters", [1])]
    diagnosis_text = get_last_diagnosis(run)
    assert "Without a gradient: boxes.weight, boxes.bias." in diagnosis_text
    assert "not finite: losses['boxes']" in diagnosis_text
    assert "find_unused_parameters=True would only hide it" in diagnosis_text


def test_unused_parameters_are_named_and_not_retried_on_old_torch(launch_fault):
    run = launch_fault("unused-parameters", "--python", old_python())
    assert [cause for cause, _ in blame(run.finish(1))] == ["unused-parameters"]
    assert "Without a gradient: boxes.weight, boxes.bias." in get_last_diagnosis(run)
    assert "NaN" not in get_last_diagnosis(run)


def test_stalled_rank_is_located_and_the_job_resumes(launch_fault, workspace):
    run = launch_fault("stall", "--idle-timeout", "5s", *RESUME_OPTIONS)
    report = run.finish()
    assert blame(report) == [("rank-stalled", [1]), (None, [])]
    assert find_location("# the stall") in get_last_diagnosis(run)
    assert report["attempts"][1]["resumed_from"].endswith("last.pt")
    log_diagnosis = json.loads(workspace.cli("diagnose", "--json", run.console).stdout)
    assert (log_diagnosis["cause"], log_diagnosis["ranks"]) == ("rank-stalled", [1])


def test_host_oom_is_distinguished_from_gpu_oom_and_reports_usage(launch_fault):
    with memory_cgroup(1024) as cgroup_prefix:
        run = launch_fault("leak", *NO_RESTARTS, launchpad=(*cgroup_prefix, *LAUNCHPAD))
        assert blame(run.finish(1)) == [("host-oom", [1])]
    diagnosis_text = get_last_diagnosis(run)
    assert "host RAM, not GPU memory" in diagnosis_text and "a guess" not in diagnosis_text
    assert "host RAM limit: 1 GB" in diagnosis_text and " in rank 1, " in diagnosis_text


def test_user_error_restarts_once_and_prints_its_traceback_last(launch_fault):
    run = launch_fault("bug", *RESUME_OPTIONS)
    assert blame(run.finish(1)) == [("user-error", [1])] * 2
    diagnosis_text = get_last_diagnosis(run)
    assert 'return {}["label"]' in diagnosis_text and "KeyError: 'label'" in diagnosis_text
    assert "happened again at" in diagnosis_text and find_location("# the bug") in diagnosis_text
    assert "rank 0 ended because of this" in diagnosis_text


@pytest.mark.parametrize(
    ("fault", "cause", "expected_text"),
    [
        ("segfault", "native-crash", find_location("# the segfault")),
        ("killed", "killed", "the kernel counted no OOM kill"),
        ("exit", "user-error", "exited with code 3"),
        ("leaves-early", "collective-mismatch", "rank 1"),
        ("short-timeout", "collective-timeout", "rank 1"),
        ("worker-crash", "dataloader-worker-died", "num_workers=0"),
        ("disk-full", "disk-full", "No space left on device"),
        ("too-many-open-files", "too-many-open-files", "(ulimit -n) is 200"),
        ("corrupt-checkpoint", "corrupt-checkpoint", "PytorchStreamReader"),
        ("port-in-use", "port-in-use", "already in use"),
        ("rendezvous-failed", "rendezvous-failed", "timed out"),
    ],
)
def test_fault_is_attributed_to_its_rank(launch_fault, fault, cause, expected_text):
    run = launch_fault(
        fault, *NO_RESTARTS, *(("--shutdown-timeout", 2) if fault == "short-timeout" else ())
    )
    assert blame(run.finish(1)) == [(cause, [1])]
    assert expected_text in get_last_diagnosis(run)


@pytest.mark.parametrize(
    ("fault", "cause", "options"),
    [
        ("nan", "non-finite-loss", NO_RESTARTS),
        ("model-mismatch", "model-mismatch", ()),
        ("network-interface", "network-interface", ()),
    ],
)
def test_job_wide_fault_stops_after_one_attempt(launch_fault, fault, cause, options):
    assert [actual_cause for actual_cause, _ in blame(launch_fault(fault, *options).finish(1))] == [
        cause
    ]


def test_missing_local_rank_argument_suggests_the_option(launch, workspace):
    script = workspace.write(
        "old.py",
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", required=True)
        parser.parse_args()
        """,
    )
    run = launch("--skip-checks", "all", script)
    assert blame(run.finish(1)) == [("local-rank-argument", [0])]
    assert "--pass-local-rank" in get_last_diagnosis(run)


def test_full_dev_shm_is_reported_with_its_size(launch_fault):
    unshare = ("unshare", "--map-root-user", "--mount")
    mount = "mount -t tmpfs -o size=8m tmpfs /dev/shm"
    can_mount = subprocess.run([*unshare, "sh", "-c", mount], capture_output=True).returncode == 0
    require(can_mount, "user namespaces")
    run = launch_fault("shm-exhausted", launchpad=(*unshare, *build_setup_command(mount)))
    assert blame(run.finish(1)) == [("shm-exhausted", [1])]
    assert "--shm-size" in get_last_diagnosis(run) and "free of 8 MB" in get_last_diagnosis(run)


def test_distributed_save_error_is_attributed_to_the_originating_rank(launch, workspace):
    script = workspace.write(
        "save.py",
        """
        import time
        import torch.distributed as dist, torch.distributed.checkpoint as dcp

        class Broken:
            def __reduce__(self):
                raise ValueError("cannot be saved")

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        try:
            dcp.save({f"own{rank}": Broken() if rank else 0}, checkpoint_id="out")
        finally:
            time.sleep(600 * rank)  # so that rank 0, which is not at fault, fails first
        """,
    )
    run = launch("--nproc-per-node", 2, "--no-standby", script)
    assert blame(run.finish(1)) == [("user-error", [1])]
