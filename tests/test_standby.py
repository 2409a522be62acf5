"""The standby's life cycle: when it is created, used, dropped or disabled."""

import shutil
import subprocess

import psutil
from harness import LAUNCHPAD, TOY, blame, memory_cgroup, old_python, require

from launchpad.supervisor.agent.launchers.torchrun.standby import Standby

HOLD_ARGUMENTS = ("--nproc-per-node=2", TOY, "--hold-at=7")

FAKE_DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


def write_library_job(workspace, source):
    workspace.write("env/site-packages/library.py", source)
    script = workspace.write("train.py", f"import torch, library\nexec(open({str(TOY)!r}).read())")
    return script, {"PYTHONPATH": str(workspace.path / "env/site-packages")}


def test_standby_is_used_and_replaced_and_its_death_does_not_fail_the_attempt(launch, workspace):
    run = launch(*HOLD_ARGUMENTS)
    for attempt in (0, 1):
        run.wait_for_standby(attempt)
        run.kill_rank(attempt, attempt)
    run.wait_for_standby(2)
    active_torchrun = psutil.Process(run.pid_of(0, 2)).parent()
    (standby,) = set(psutil.Process(run.process.pid).children()) - {active_torchrun}
    standby.children()[0].kill()
    assert run.wait_for_event("standby", state="dropped")["reason"] == "it died"
    (workspace.path / "go").touch()
    report = run.finish()
    assert [attempt["from_standby"] for attempt in report["attempts"]] == [False, True, True]


def test_rank_death_before_handshake_is_detected(launch, workspace):
    workspace.write(
        "site/sitecustomize.py",
        """
        import os, subprocess
        start = subprocess.Popen.__init__
        def start_and_kill(self, args, **options):
            if (options.get("env") or {}).get("LOCAL_RANK") == "1" and not os.path.exists("died"):
                open("died", "w").close()
                args = ["sh", "-c", "kill -9 $$"]
            start(self, args, **options)
        subprocess.Popen.__init__ = start_and_kill
        """,
    )
    script = workspace.write("train.py", "")
    run = launch("--nproc-per-node=2", script, env={"PYTHONPATH": str(workspace.path / "site")})
    assert blame(run.finish()) == [("killed", [1]), (None, [])]


def test_torchrun_startup_subprocess_is_not_treated_as_a_rank(launch, workspace):
    workspace.write(
        "site/sitecustomize.py",
        """
        import subprocess, sys, time
        for program in ("true", "false") if sys.argv[0].endswith("torchrun.py") else ():
            helper, deadline = subprocess.Popen([program]), time.monotonic() + 1.2
            while time.monotonic() < deadline:  # as on a busy machine
                pass
            helper.wait()
        """,
    )
    script = workspace.write("train.py", "print('trained')")
    run = launch(script, env={"PYTHONPATH": str(workspace.path / "site")})
    assert blame(run.finish()) == [(None, [])]
    assert "[rank 0] trained" in run.output


def test_conda_packages_are_not_classified_as_user_code(launch):
    run = launch(f"--python={old_python()}", *HOLD_ARGUMENTS)
    assert run.wait_for_standby()["reason"] is None


def test_new_plan_of_one_rank_keeps_the_plans_of_other_ranks():
    standby, plan = Standby(print), {"user_files": {}, "user_folders": [], "top_names": []}
    standby.record_import_plan(0, 0, plan | {"user_files": {"gone.py": [1, 1]}})
    standby.record_import_plan(0, 1, plan)
    standby.record_import_plan(1, 1, plan)
    assert standby.pop_worker_group(None) == (None, "gone.py was edited")


def test_standby_is_dropped_when_a_package_is_installed(launch, workspace):
    script, env = write_library_job(workspace, "")
    run = launch(script, "--hold-at=7", env=env)
    run.wait_for_standby()
    workspace.write("env/site-packages/other-1.0.dist-info/METADATA", "")
    assert "packages changed" in run.wait_for_event("standby", state="dropped")["reason"]


def test_preloading_stops_before_an_import_that_starts_cuda(launch, workspace):
    require(shutil.which("cc"), "a C compiler, for a fake driver")
    # Not in the working directory, where a CUDA build of torch would load it on import.
    source = workspace.write("driver/driver.c", FAKE_DRIVER)
    driver = source.with_name("libcuda.so.1")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver, source], check=True
    )
    script, env = write_library_job(
        workspace, f"import ctypes; ctypes.CDLL({str(driver)!r}).cuInit(0)"
    )
    run = launch(script, "--hold-at=7", env=env)
    assert run.wait_for_standby()["reason"] == "imports are cold from library, as it starts CUDA"
    driver_processes = [
        process
        for process in workspace.processes()
        if any(mapping.path == str(driver) for mapping in process.memory_maps())
    ]
    assert [process.pid for process in driver_processes] == [run.pid_of(0)]
    run.kill_rank(0)
    run.wait_for_output("holding in attempt 1")
    (workspace.path / "go").touch()
    assert run.finish()["attempts"][1]["from_standby"]


def test_standby_requires_twice_its_size_in_free_memory(launch):
    with memory_cgroup(1100) as cgroup_command:  # holds the job with a CPU or a CUDA build of torch
        run = launch(*HOLD_ARGUMENTS, launchpad=(*cgroup_command, *LAUNCHPAD))
        assert "of free RAM" in run.wait_for_event("standby", state="off")["reason"]


def test_standby_is_dropped_under_memory_pressure_and_oom_kill_is_predicted(launch, workspace):
    leak = workspace.write(
        "leak.py",
        f"""
        import os, sys, time
        sys.argv[1:] = ["--steps=3"]
        toy = open({str(TOY)!r}).read().replace("dist.destroy_process_group()", "")
        exec(toy)
        def evaluate():
            kept.append(bytearray(b"x" * 2**22))
            time.sleep(0.05)
        kept = []
        while True:
            if rank == 0 and os.path.exists("go"):
                evaluate()
            else:
                time.sleep(0.01)
            dist.barrier()
        """,
    )
    with memory_cgroup(1800) as cgroup_command:
        run = launch(
            "--nproc-per-node=2", "--max-restarts=0", leak, launchpad=(*cgroup_command, *LAUNCHPAD)
        )
        run.wait_for_standby()
        (workspace.path / "go").touch()
        report = run.finish(exit_code=1)
    assert run.events("standby")[-1]["reason"] == "available RAM is too low"
    assert blame(report) == [("host-oom", [0])]
    forecast = report["attempts"][0]["warnings"][0]["text"]
    assert forecast.startswith("rank 0 grows")
    assert "/min in evaluate(); host RAM reaches 1.8 GB" in forecast
    assert "1.8 GB" in " ".join(report["attempts"][0]["diagnosis"]["evidence"])
