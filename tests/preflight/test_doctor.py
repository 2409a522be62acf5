"""`launchpad doctor` on this machine, under real limits, with nothing faked."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import memory_cgroup, old_python, require

from launchpad.preflight.check_runner import CHECK_IDS

DOCTOR = [sys.executable, "-m", "launchpad", "doctor", "--skip-checks=p2p", "--no-capabilities"]


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("NCCL_", "GLOO_", "KUBERNETES_", "SLURM_")):
            monkeypatch.delenv(name)


def run_after_setup(setup, command, unshare=None):
    wrapper = ["unshare", "--map-root-user", unshare] if unshare else []
    require(
        not wrapper
        or subprocess.run([*wrapper, "sh", "-c", setup], capture_output=True).returncode == 0,
        "user namespaces",
    )
    shell = ["sh", "-c", f'{setup} && exec "$@"', "sh"]
    return subprocess.run([*wrapper, *shell, *command], capture_output=True, text=True)


def run_doctor(*arguments, setup="true", unshare=None):
    completed = run_after_setup(setup, [*DOCTOR, "--json", *arguments], unshare)
    assert completed.stderr == ""
    checks = {check["id"]: check for check in json.loads(completed.stdout)["checks"]}
    assert completed.returncode == (
        3 if any(check["status"] == "fail" for check in checks.values()) else 0
    )
    return checks


def test_every_check_reports_and_every_problem_has_a_fix():
    checks = run_doctor("missing.py", "--ram-per-rank", "900T")
    assert tuple(checks) == CHECK_IDS
    assert (checks["script"]["status"], checks["host-ram"]["status"]) == ("fail", "fail")
    for check in checks.values():
        assert check["message"]
        assert bool(check["fix"]) == (check["status"] in ("warn", "fail"))


def test_text_puts_problems_last_and_reads_the_config_file():
    Path("launchpad.yaml").write_text("ram_per_rank: 900T\n")
    lines = run_after_setup("true", DOCTOR).stdout.splitlines()
    assert lines[-3].startswith("fail  host-ram")
    assert lines[-2].strip().startswith("fix: ")
    assert lines[-1].endswith("1 failed")


@pytest.mark.parametrize(
    "arguments", [["--gpus", "many"], ["--skip-checks", "shmm"], ["--python", "/no"]]
)
def test_bad_options_get_a_fix_and_no_traceback(arguments):
    completed = run_after_setup("true", [*DOCTOR, *arguments])
    assert (completed.returncode, "fix: " in completed.stderr, "Traceback" in completed.stderr) == (
        2,
        True,
        False,
    )


def test_small_shm_is_a_warning():
    setup = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    shm = run_doctor(setup=setup, unshare="--mount")["shm"]
    assert shm["status"] == "warn"
    assert "the size of /dev/shm is 64 MB" in shm["message"]
    assert "--shm-size=" in shm["fix"]


def test_full_disk_is_a_warning():
    Path("saves").mkdir()
    setup = "mount -t tmpfs -o size=8m tmpfs saves"
    disk = run_doctor("--checkpoint-dir", "saves/run", setup=setup, unshare="--mount")["disk"]
    assert (disk["status"], "has 8 MB free" in disk["message"]) == ("warn", True)


def test_low_open_file_limit_is_a_warning():
    files = run_doctor("--nproc-per-node", "1", setup="ulimit -Sn 64")["open-files"]
    assert (files["status"], "may open 64 files" in files["message"]) == ("warn", True)
    assert files["fix"].startswith("ulimit -n ")


@pytest.fixture
def one_gb_cgroup():
    with memory_cgroup(1024) as cgroup_command:
        yield cgroup_command[-1]


def test_ram_is_checked_against_the_cgroup_limit(one_gb_cgroup):
    setup = f"echo $$ > {one_gb_cgroup}"
    ram = run_doctor("--nproc-per-node", "2", "--ram-per-rank", "600M", setup=setup)["host-ram"]
    assert ram["status"] == "fail"
    assert "needs 1.2 GB" in ram["message"]
    assert "the cgroup's memory limit is 1 GB" in ram["message"]
    assert (
        run_doctor("--nproc-per-node", "1", "--ram-per-rank", "300M", setup=setup)["host-ram"][
            "status"
        ]
        == "ok"
    )


def test_interface_check_fails_exactly_when_gloo_rejects_the_value():
    values = ["lo", "lo,", "x", "missing0", "lo,missing0", "=lo", "^missing0", ",lo"]
    program = """if True:
        import os, sys, torch.distributed as dist
        for os.environ["GLOO_SOCKET_IFNAME"] in sys.argv[1:]:
            try:
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                dist.destroy_process_group()
                print("status: ok")
            except RuntimeError:
                print("status: fail")
    """
    output_lines = run_after_setup(
        "true", [sys.executable, "-c", program, *values]
    ).stdout.splitlines()
    gloo_statuses = [
        line.removeprefix("status: ") for line in output_lines if line.startswith("status")
    ]
    Path("train.py").write_text("init_process_group('gloo')")
    doctor_output = [
        run_doctor("train.py", "--nproc-per-node=2", setup=f"export GLOO_SOCKET_IFNAME='{value}'")
        for value in values
    ]
    assert [checks["network-interface"]["status"] for checks in doctor_output] == gloo_statuses
    assert gloo_statuses.count("fail") == 5


def test_nodes_count_as_different_hosts_unless_master_addr_is_loopback():
    def get_status(*arguments):
        checks = run_doctor("--nodes", "2", *arguments, setup="export GLOO_SOCKET_IFNAME=lo")
        return checks["network-interface"]["status"]

    assert (get_status(), get_status("--master-addr", "127.0.0.1")) == ("warn", "ok")


@pytest.mark.parametrize("python", [lambda: sys.executable, old_python], ids=["new", "old"])
def test_cpus_are_counted_as_the_jobs_torchrun_counts_them(python):
    setup = f"taskset -pc {min(os.sched_getaffinity(0))} $$ > /dev/null"
    program = "from torch.distributed.run import determine_local_world_size as n; print(n('cpu'))"
    doctor_output = run_after_setup(
        setup, [*DOCTOR, "--json", "--nproc-per-node=cpu", "--python", python()]
    )
    assert json.loads(doctor_output.stdout)["ranks"] == int(
        run_after_setup(setup, [python(), "-c", program]).stdout
    )


def test_the_checks_do_not_import_torch():
    completed = run_after_setup("true", [DOCTOR[0], "-X", "importtime", *DOCTOR[1:]])
    imported = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert "launchpad.preflight.check_runner" in imported
    assert not imported & {"torch", "pynvml"}
