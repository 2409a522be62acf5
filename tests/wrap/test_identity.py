"""How the jobs of a wrapped command are distinguished and numbered."""

import os
import subprocess

import pytest

from launchpad.job_environment import RunResult
from launchpad.supervisor.agent.launchers.wrapped.job_matching import match_job, read_context
from launchpad.supervisor.agent.launchers.wrapped.python_process import PythonProcess
from launchpad.supervisor.agent.worker_group import Entrypoint, WrapConfig
from launchpad.supervisor.leader.wrapped_jobs import WrappedJobs


def make_process(arguments):
    return PythonProcess(1, None, (), "/project/train.py", tuple(arguments.split()), {}, "/project")


def make_entrypoint(arguments, concurrent_arguments=None):
    process = make_process(arguments)
    concurrent = (make_process(concurrent_arguments).signature,) if concurrent_arguments else ()
    signatures = (process.signature, process.stable_signature)
    return Entrypoint(process.name, signatures=signatures, concurrent_signatures=concurrent)


@pytest.mark.parametrize(
    ("first", "second", "is_same_job"),
    [
        ("--local_rank=0 --lr 1", "--local-rank=1 --lr 1", True),
        ("--master_port 1 a.py", "--master_port=2 a.py", True),
        ("--lr 1e-3", "--lr 1e-4", False),
        ("--export 1", "--export 2", False),
    ],
)
def test_signature_ignores_only_rendezvous_options(first, second, is_same_job):
    assert (make_process(first).signature == make_process(second).signature) == is_same_job


def test_context_holds_changed_variables_and_config_files(tmp_path):
    def read_child_context(config_text, **variables):
        (tmp_path / "run.yaml").write_text(config_text)
        options = {"cwd": tmp_path, "env": os.environ | variables, "bufsize": 0}
        with subprocess.Popen("cat", stdin=-1, stdout=-1, **options) as child:
            child.stdin.write(b"\n")
            child.stdout.readline()  # its environment is readable once exec has completed
            process = PythonProcess(
                child.pid, None, (), "", ("--config=run.yaml",), {}, str(tmp_path)
            )
            return read_context(process, os.environ)

    baseline = read_child_context("lr: 1")
    assert read_child_context("lr: 1", MASTER_PORT="1", LOCAL_RANK="3", NCCL_DEBUG="1") == baseline
    for name in ("SEED", "LORA_RANK", "DATA_PATH", "TARGET_MODULES"):
        assert read_child_context("lr: 1", **{name: "2"}) != baseline
    assert read_child_context("lr: 2") != baseline


@pytest.mark.parametrize(
    ("entrypoint", "other_arguments", "arguments", "expected"),
    [
        (None, None, "--lr 1", "here"),
        (Entrypoint("train.py"), None, "--lr 1", "here"),  # recorded without signatures
        (make_entrypoint("--lr 1"), None, "--lr 2", "next"),
        (make_entrypoint("--lr 1"), None, "--lr 1 --amp", "next"),
        (make_entrypoint("--lr 1"), None, "--resume-from latest --lr 1", "here"),
        (make_entrypoint("--init base.pt"), None, "--from=out/last.pt", "here"),
        (make_entrypoint("--id 3fa85f64-5717-4562"), None, "--id 9b1deb4d-3b7d-4bad", "here"),
        (make_entrypoint("--lr 1"), "--lr 2", "--lr 1", "here"),
        (make_entrypoint("--lr 1"), "--lr 2", "--lr 2", "next"),
        (make_entrypoint("--lr 0.0001"), "--lr 2", "--lr 0.0003", "next"),
        (make_entrypoint("--out a/2027-01-07_10-00"), "--lr 2", "--out a/2027-01-08_09-30", "here"),
        (make_entrypoint("--lr 1", "--lr 2"), None, "--lr 2", "elsewhere"),
        (make_entrypoint("--seed 1000", "--seed 2000"), None, "--seed 3000", "next"),
    ],
)
def test_match_job_selects_the_process_that_gets_the_checkpoint(
    entrypoint, other_arguments, arguments, expected
):
    other_signatures = (make_process(other_arguments).signature,) if other_arguments else ()
    wrap_config = WrapConfig(
        False, bool(other_signatures), entrypoint, None, other_signatures, requires_match=True
    )
    assert match_job(wrap_config, make_process(arguments), "/project/out/last.pt") == expected


def test_only_job_may_be_edited_before_a_manual_resume():
    jobs = WrappedJobs(entrypoints={0: make_entrypoint("--batch 64")})
    assert match_job(jobs.build_wrap_config(None), make_process("--batch 32"), None) == "here"
    jobs.unedited_jobs.add(0)
    assert match_job(jobs.build_wrap_config(None), make_process("--batch 32"), None) == "next"


@pytest.mark.parametrize(
    ("job_number", "started", "failed", "arguments", "expected_number"),
    [
        (0, {0}, set(), "b", 1),
        (0, {0}, set(), "c", 2),  # b is skipped
        (0, {0}, set(), "launcher", 1),
        (0, {0}, {0}, "a", 0),  # a retry
        (1, {0, 1}, {0}, "a", 0),  # a retry after another job
        (0, set(), set(), "unknown", 3),
    ],
)
def test_next_job_number(job_number, started, failed, arguments, expected_number):
    jobs = WrappedJobs(
        job_number, entrypoints=dict(enumerate(map(make_entrypoint, "abc"))), started_jobs=started
    )
    jobs.failed_jobs = dict.fromkeys(failed, RunResult("failed", "killed", 1))
    jobs.select_next_job(make_process(arguments).signature)
    assert jobs.job_number == expected_number


def test_success_names_a_job_whose_exit_code_is_unknown():
    jobs = WrappedJobs(unwatched_results={0: {"failures": [], "unverified": ["`python train.py`"]}})
    result = jobs.get_command_result(RunResult("succeeded", None, 0))
    assert "the exit code of `python train.py` is unknown" in result.reason
