"""Memory limits, and the RAM, /dev/shm, CPU, disk and py-spy checks, on simulated hosts."""

import os
import threading

import pytest
from preflight.machines import GB, H100, write_files

from launchpad.host.memory import CGROUP, MACHINE, SLURM, read_memory
from launchpad.preflight.facts import host, system
from launchpad.preflight.facts.system import DiskSpace, read_disk

MB = 1024**2
MEMINFO = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {50 << 20} kB"}
V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def test_cgroup_v2_is_bound_by_an_ancestor_and_counts_cache_but_not_tmpfs_as_free(tmp_path):
    stat = f"anon {2 * GB}\nfile {5 * GB}\nshmem {GB}\ninactive_file {3 * GB}\nactive_file {GB}"
    write_files(
        tmp_path, {**MEMINFO, "proc/self/cgroup": "0::/job/step", "proc/self/mountinfo": V2_MOUNT}
    )
    write_files(
        tmp_path / "sys/fs/cgroup/job",
        {
            "memory.max": 8 * GB,
            "memory.current": 7 * GB,
            "memory.stat": stat,
            "step/memory.max": "max",
            "step/memory.events": "oom 5\noom_kill 2\noom_group_kill 0",
        },
    )
    memory = read_memory(tmp_path, {})
    assert (memory.limit_bytes, memory.source) == (8 * GB, CGROUP)
    assert (memory.available_bytes, memory.oom_kills) == (5 * GB, 2)
    assert read_memory(tmp_path, {"SLURM_MEM_PER_NODE": "8192"}).source == SLURM


@pytest.mark.parametrize("mounted", ["/kubepods/pod1/main", "/"])
def test_cgroup_v1_in_a_container_whose_path_is_the_nodes(tmp_path, mounted):
    mount = f"40 36 0:36 {mounted} /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"
    write_files(tmp_path, {**MEMINFO, "proc/self/mountinfo": f"{mount}\n{V2_MOUNT}"})
    write_files(tmp_path, {"proc/self/cgroup": "4:memory:/kubepods/pod1/main\n0::/"})
    files = {
        "memory.limit_in_bytes": 9223372036854771712,
        "memory.usage_in_bytes": 3 * GB,
        "memory.stat": f"hierarchical_memory_limit {4 * GB}\ntotal_inactive_file {GB}",
        "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1",
    }
    write_files(tmp_path / "sys/fs/cgroup/memory", files)
    memory = read_memory(tmp_path, {})
    assert (memory.limit_bytes, memory.available_bytes, memory.oom_kills) == (4 * GB, 2 * GB, 1)


@pytest.mark.parametrize(
    ("env", "gb"),
    [
        ({"MEM_PER_NODE": "16384"}, 16),
        ({"MEM_PER_CPU": "2048", "CPUS_ON_NODE": "4"}, 8),
        ({"MEM_PER_GPU": "10240", "GPUS_ON_NODE": "2"}, 20),
        ({"MEM_PER_NODE": "0"}, 64),
        ({"MEM_PER_NODE": "lots"}, 64),
    ],
)
def test_slurm_without_a_cgroup_counts_the_process_tree(tmp_path, env, gb):
    statm = f"999999 {GB // os.sysconf('SC_PAGE_SIZE')} 0"
    write_files(
        tmp_path, {**MEMINFO, "proc/vmstat": "oom_kill 7", "proc/self/task/1/children": "2 "}
    )
    write_files(
        tmp_path, {"proc/2/statm": statm, "proc/2/task/2/children": "3 ", "proc/3/statm": statm}
    )
    memory = read_memory(tmp_path, {f"SLURM_{name}": value for name, value in env.items()})
    assert (memory.limit_bytes, memory.oom_kills) == (gb * GB, 7)
    assert (memory.source, memory.available_bytes) == (
        (MACHINE, 50 * GB) if gb == 64 else (SLURM, (gb - 2) * GB)
    )


def test_ram_in_use_warns_and_a_low_slurm_limit_fails(machine):
    machine.write_files({"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {10 << 20} kB"})
    assert "free some" in machine.get_only_problem(
        "host-ram", "warn", nproc_per_node=2, ram_per_rank="8G"
    )
    machine.env["SLURM_MEM_PER_NODE"] = "4096"
    assert "--mem=16G" in machine.get_only_problem(
        "host-ram", "fail", nproc_per_node=2, ram_per_rank="8G"
    )


@pytest.mark.parametrize(
    ("arguments", "script", "status"),
    [
        ((), "", "ok"),
        (("--num-workers", "16"), "", "warn"),
        (("--dataloader_num_workers=16",), "", "warn"),
        (("data.num_workers=16",), "", "warn"),
        ((), "DataLoader(data, num_workers=16)", "warn"),
        (("--workers", "0"), "DataLoader(data, num_workers=16)", "ok"),
    ],
)
def test_shm_against_dataloader_workers(machine, arguments, script, status):
    machine.system["shm"] = DiskSpace(GB, GB, True)
    write_files(machine.cwd, {"train.py": script})
    assert machine.run_checks(nproc_per_node=4, args=arguments)["shm"]["status"] == status


def test_newer_nccl_needs_less_shm_but_not_in_a_default_container(machine):
    options = {"gpus": 4, "args": ("--num-workers=0",)}
    machine.add_gpus(4, H100).system["shm"] = DiskSpace(64 * MB, 64 * MB, True)
    assert machine.get_problems(**options) == {}
    machine.env["KUBERNETES_SERVICE_HOST"] = "kubernetes.invalid"
    assert "emptyDir: {medium: Memory, sizeLimit: 1Gi}" in machine.get_only_problem(
        "shm", "warn", **options
    )
    machine.write_files({"proc/self/status": f"CapEff:\t{1 << system.CAP_SYS_NICE:016x}"})
    assert machine.get_problems(**options) == {}
    machine.install_torch("2.5.1", "12.4", "2.21.5", "sm_80 sm_90")
    machine.get_only_problem("shm", "warn", **options)


def test_shm_that_is_full_or_missing(machine):
    machine.system["shm"] = DiskSpace(8 * GB, MB, True)
    assert "ls -lhS /dev/shm" in machine.get_only_problem("shm", "warn")
    machine.system["shm"] = None
    assert "missing" in machine.get_only_problem("shm", "warn")


def test_cpu_quota(machine):
    machine.write_files(
        {"proc/self/cgroup": "0::/", "proc/self/mountinfo": V2_MOUNT, ".dockerenv": ""}
    )
    machine.write_files({"sys/fs/cgroup/cpu.max": "150000 100000"})
    text = machine.get_only_problem("cpus", "warn", nproc_per_node=4)
    assert "1.5 CPUs" in text
    assert "--cpus=4" in text


def test_disk_needs_space_for_one_more_checkpoint(machine):
    checkpoint_directory = machine.cwd / "saves"
    write_files(checkpoint_directory, {"step-9/model.pt": "", "latest": "step-9"})
    os.truncate(checkpoint_directory / "step-9/model.pt", 600 * GB)  # sparse
    assert "last checkpoint took 600 GB" in machine.get_only_problem(
        "disk", "warn", checkpoint_dir=checkpoint_directory
    )
    assert (
        read_disk(checkpoint_directory / "not/yet", machine.cwd).directory == checkpoint_directory
    )


def test_disk_check_is_skipped_on_timeout(machine, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(system, "read_disk", lambda *_: released.wait())
    monkeypatch.setattr(host, "DISK_TIMEOUT_S", 0.1)
    try:
        assert machine.run_checks()["disk"]["status"] == "skip"
    finally:
        released.set()


def test_stacks_under_yama(machine):
    machine.write_files({"proc/sys/kernel/yama/ptrace_scope": 1})
    assert machine.get_problems() == {}
    machine.write_files({"proc/sys/kernel/yama/ptrace_scope": 2})
    assert "ptrace_scope=1" in machine.get_only_problem("stacks", "warn")
