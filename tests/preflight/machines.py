"""Simulated hosts: sysfs and procfs trees, and the return values of their driver libraries.

The trees follow the kernel's ABI documents, and are read by the same code as a real host's.
"""

import json
import math
import os
import shutil
import sys
from pathlib import Path

from launchpad.preflight import check_runner, communication_check
from launchpad.preflight.all_reduce_runner import AllReduceResult, AllReduceTest
from launchpad.preflight.facts import host as host_facts
from launchpad.preflight.facts.network import Interface, Network
from launchpad.preflight.facts.system import DiskSpace
from launchpad.preflight.launch_checks import check_before_run
from launchpad.spec.job import JobSpec

GB = 1024**3
SCRIPTS = Path(__file__).with_name("scripts")
RTX_4090 = {"name": "NVIDIA GeForce RTX 4090", "sm": 89, "gb": 24}
V100_PCIE = {"name": "Tesla V100-PCIE-32GB", "sm": 70, "gb": 32, "ecc": 0, "p2p": True}
H100 = {"name": "NVIDIA H100 80GB HBM3", "sm": 90, "gb": 80, "ecc": 0, "p2p": True, "nvlinks": 18}
PASSED = AllReduceTest(AllReduceResult.PASSED, bytes_per_s=7.5e9)
HUNG = AllReduceTest(AllReduceResult.HUNG, "no result in 23 s")
LOOPBACK = Interface("lo", True, ("127.0.0.1", "::1"))
ETH0 = Interface("eth0", True, ("10.0.0.5", "fe80::1%eth0"))


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def make_bridge_config(acs_control):
    """Advanced Error Reporting at 0x100, which points to ACS at 0x148."""
    config_space = bytearray(4096)
    config_space[0x100:0x104] = (0x0001 | 1 << 16 | 0x148 << 20).to_bytes(4, "little")
    config_space[0x148:0x14C] = (0x000D | 1 << 16).to_bytes(4, "little")
    config_space[0x14C:0x150] = (0x005F | acs_control << 16).to_bytes(4, "little")
    return bytes(config_space)


class Machine:
    def __init__(self, directory, monkeypatch):
        self.root, self.site_packages, self.cwd = (
            directory / "root",
            directory / "site",
            directory / "work",
        )
        self.monkeypatch = monkeypatch
        self.library_state = {"init": 0, "gpus": [], "verbs_devices": 0, "libcuda": None}
        self.library_state |= {"driver": "570.86.15", "cuda": 12080}
        self.env = {
            "PYTHONPATH": str(self.site_packages),
            "XDG_CACHE_HOME": str(directory / "cache"),
        }
        self.env["PATH"] = os.environ["PATH"]
        # Facts that come from system calls, not from files.
        self.system = {
            "cpu_count": 64,
            "open_files": (1024, 1 << 20),
            "memlock_bytes": (math.inf,) * 2,
        }
        self.system["shm"] = DiskSpace(64 * GB, 64 * GB, True)
        self.network = Network((LOOPBACK, ETH0), "node1", ("10.0.0.5",))
        self.log_lines, self.tested_settings = [], []
        write_files(self.cwd, {"train.py": "import torch\ntorch.distributed.init_process_group()"})
        write_files(
            self.site_packages, {"sitecustomize.py": (SCRIPTS / "driver_libraries.py").read_bytes()}
        )
        self.write_files({"proc/sys/kernel/random/boot_id": "boot-1", "dev/kmsg": "6,1,0,-;Linux"})
        self.set_ram(512)
        self.install_torch("2.7.0+cu128", "12.8", "2.26.2", "sm_70 sm_80 sm_86 sm_90 sm_100")
        self.mock_all_reduce(lambda env: PASSED)
        monkeypatch.setattr(check_runner, "collect_host_facts", self._collect_host_facts)

    def _collect_host_facts(self, *arguments, **options):
        host = host_facts.collect_host_facts(*arguments, **options)
        disk = host.disk and host.disk._replace(space=DiskSpace(1000 * GB, 500 * GB, True))
        return host._replace(
            system=host.system._replace(**self.system), network=self.network, disk=disk
        )

    def write_files(self, files):
        write_files(self.root, files)

    def set_ram(self, gb):
        self.write_files(
            {"proc/meminfo": f"MemTotal: {gb << 20} kB\nMemAvailable: {(gb - 2) << 20} kB"}
        )

    def install_torch(self, version, cuda=None, nccl=None, architectures="", hip=None):
        for dist_info in self.site_packages.glob("nvidia_nccl*"):
            shutil.rmtree(dist_info)
        if nccl:
            (self.site_packages / f"nvidia_nccl_cu{cuda[:2]}-{nccl}.dist-info").mkdir()
        build = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip = {hip!r}"
        files = {
            "torch/__init__.py": (SCRIPTS / "torch_on_gloo.py").read_bytes(),
            "torch/version.py": build,
            "torch/lib/libtorch_python.so": f"\x7fELF\0sm_\0{architectures}\0".encode(),
        }
        write_files(self.site_packages, files)

    def add_pci_device(self, hops, vendor, class_code, acs_control=0):
        directory = self.root / "sys/devices" / "/".join(hops)
        write_files(directory, {"vendor": vendor, "class": class_code})
        for bridge in list(directory.parents)[: len(hops) - 2]:
            write_files(bridge, {"config": make_bridge_config(acs_control)})
        link = self.root / "sys/bus/pci/devices" / hops[-1]
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(directory)
        return directory

    def add_gpus(self, count, model, switch=False, acs_control=0, iommu="identity", **gpu_state):
        for _ in range(count):
            number = len(self.library_state["gpus"])
            bridges = [f"0000:00:{number + 1:02x}.0"]
            if switch:
                bridges = ["0000:00:01.0", "0000:01:00.0", f"0000:02:{number:02x}.0"]
            hops = ["pci0000:00", *bridges, f"0000:{0x1A + number:02x}:00.0"]
            directory = self.add_pci_device(hops, "0x10de", "0x030200", acs_control)
            write_files(directory, {"iommu_group/type": iommu})
            uuid = f"GPU-{number}a5b0c1d-0000-4000-8000-000000000000"
            self.library_state["gpus"].append(
                {**model, "bus": 0x1A + number, "uuid": uuid, **gpu_state}
            )
        return self

    def add_adapter(
        self, number, state="4: ACTIVE", link="InfiniBand", rate="400 Gb/sec (4X NDR)", **files
    ):
        physical = "2: Polling" if "DOWN" in state else "5: LinkUp"
        port = {"state": state, "phys_state": physical, "link_layer": link, "rate": rate}
        port["counters/port_rcv_data"] = files.get("received", 0)
        if link == "Ethernet":
            for index, kind in enumerate(["IB/RoCE v1", "RoCE v2"] * 2):
                gid = "fe80:0000:0000:0000:0a00:27ff:fe00:0001", "0000:" * 5 + "ffff:0a00:0005"
                port |= {f"gids/{index}": gid[index // 2], f"gid_attrs/types/{index}": kind}
            port["gids/4"] = ":".join(["0000"] * 8)
        device = self.root / f"sys/class/infiniband/mlx5_{number}"
        write_files(device / "ports/1", port)
        write_files(device, {"board_id": files.get("board", "MT_0000000838")})
        self.write_files({f"sys/class/infiniband_verbs/uverbs{number}/ibdev": f"mlx5_{number}"})
        self.write_files(
            {f"dev/infiniband/uverbs{number}": "", "sys/module/nvidia_peermem/version": "570"}
        )
        self.library_state["verbs_devices"] += 1
        return self

    def mock_all_reduce(self, get_result):
        """Replace the test's ranks with `get_result`, a function of their environment."""

        def run_all_reduce_test(python, env, rank_count, extended_timeout):
            self.extended_timeout = extended_timeout
            self.tested_settings.append(
                {name: value for name, value in env.items() if name not in self.env}
            )
            return get_result(env)

        self.monkeypatch.setattr(communication_check, "run_all_reduce_test", run_all_reduce_test)

    def make_spec(self, **options):
        write_files(self.site_packages, {"machine.json": json.dumps(self.library_state)})
        return JobSpec(**{"script": "train.py", "cwd": self.cwd, "master_addr": "node0", **options})

    def run_preflight(self, peak_bytes=None, **options):
        spec = self.make_spec(**options)
        return check_before_run(
            spec, sys.executable, self.env, peak_bytes, self.log_lines.append, self.root
        )

    def run_checks(self, peak_bytes=None, thorough=False, **options):
        spec, log = self.make_spec(**options), self.log_lines.append
        report = check_runner.run_checks(
            spec, sys.executable, self.env, peak_bytes, log, thorough=thorough, root=self.root
        )
        return {result.id: result.to_json() for result in report.results}

    def get_problems(self, **options):
        results = self.run_checks(**options).values()
        return {result["id"]: result for result in results if result["status"] in ("warn", "fail")}

    def get_only_problem(self, check_id, status, **options):
        """Assert that only `check_id` has a problem, and return its message, evidence and fix."""
        problems = self.get_problems(**options)
        assert {name: problem["status"] for name, problem in problems.items()} == {
            check_id: status
        }, problems
        problem = problems[check_id]
        return "\n".join([problem["message"], *problem["evidence"], problem["fix"] or ""])
