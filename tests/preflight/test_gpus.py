"""The GPU checks and the rank count, on simulated hosts."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from preflight.machines import H100, RTX_4090, V100_PCIE

from launchpad.errors import PreflightError
from launchpad.preflight.facts import gpus as gpu_facts
from launchpad.preflight.facts.gpus import Gpu, get_visible_gpus

FOUR_GPUS = tuple(
    Gpu(index, uuid=f"GPU-{name}") for index, name in enumerate(["aa1", "aa2", "bb", "cc"])
)


@pytest.mark.parametrize(
    ("visible_devices", "expected_indices", "has_error"),
    [
        ("2,0", [2, 0], False),
        (" 1, 3,", [1, 3], False),
        ("", [], False),
        ("-1", [], False),
        ("0,2,-1,1", [0, 2], False),
        ("0,7,1", [0], True),
        ("0,1,0", [], True),
        ("GPU-bb,GPU-aa2", [2, 1], False),
        ("GPU-c,GPU-aa", [3], True),
        ("all", [], True),
        ("MIG-unknown", [], True),
    ],
)
def test_visible_devices(visible_devices, expected_indices, has_error):
    visible = get_visible_gpus(FOUR_GPUS, {"CUDA_VISIBLE_DEVICES": visible_devices})
    assert ([gpu.index for gpu in visible.gpus], bool(visible.error)) == (
        expected_indices,
        has_error,
    )


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.sampled_from(["0", "1", "2", "3", "4", "-1", "x", "", " 1", "2gpu"]), max_size=5)
)
def test_indices_are_read_as_torch_reads_them(entries):
    torch = pytest.importorskip("torch")
    visible_devices = ",".join(entries)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
        patch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 4)
        expected = torch.cuda._device_count_nvml()
    actual = len(get_visible_gpus(FOUR_GPUS, {"CUDA_VISIBLE_DEVICES": visible_devices}).gpus)
    # torch detects repeats even after a nonexistent index; launchpad stops at that index.
    assert actual == expected or ("4" in entries and expected == 0)


@pytest.mark.parametrize(
    ("options", "count_with_gpus", "count_without_gpus"),
    [
        ({}, 1, 1),
        ({"gpus": 2}, 2, 2),
        ({"gpus": "all"}, 4, 1),
        ({"nproc_per_node": "auto"}, 4, 64),
        ({"nproc_per_node": "cpu"}, 64, 64),
        ({"nproc_per_node": 6}, 6, 6),
        ({"nproc_per_node": 6, "gpus": 2}, 6, 6),
    ],
)
def test_rank_count(machine, options, count_with_gpus, count_without_gpus):
    preflight_result = machine.run_preflight(**options)
    assert (preflight_result.rank_count, preflight_result.uses_gpus) == (count_without_gpus, False)
    preflight_result = machine.add_gpus(4, H100).run_preflight(**options)
    assert (preflight_result.rank_count, preflight_result.uses_gpus) == (count_with_gpus, True)


def test_nproc_per_node_gpu_requires_a_gpu(machine):
    with pytest.raises(PreflightError, match="torch can use none"):
        machine.run_preflight(nproc_per_node="gpu")
    assert machine.add_gpus(3, H100).run_preflight(nproc_per_node="gpu").rank_count == 3


def test_no_hardware_runs_cpu_ranks_but_not_inside_an_allocation(machine):
    machine.add_pci_device(
        ["pci0000:00", "0000:00:02.0"], "0x1a03", "0x030000"
    )  # a server's console
    machine.env |= {"NVIDIA_VISIBLE_DEVICES": "all", "SLURM_GPUS_ON_NODE": "0"}
    machine.run_preflight(gpus=4)
    assert machine.log_lines[0] == "this machine has no GPU, so the job runs as 4 CPU ranks"
    assert len(machine.log_lines) == 2
    machine.env["SLURM_JOB_GPUS"] = "0,1,2,3"
    assert "GPUs were allocated" in machine.get_only_problem("gpus", "fail", gpus=4)
    assert machine.get_problems(nproc_per_node=4) == {}


def test_too_few_gpus(machine):
    machine.add_gpus(4, H100).env["CUDA_VISIBLE_DEVICES"] = "0,1,9,3"
    text = machine.get_only_problem("gpus", "fail", gpus=4)
    assert "needs 4 GPUs, but sees 2" in text
    assert "'9' names no GPU" in text
    assert machine.tested_settings == []
    machine.get_only_problem("gpus", "warn", nproc_per_node=4)


@pytest.mark.parametrize(
    ("init", "fix"), [(18, "reboot"), (9, "modprobe nvidia"), (None, "install NVIDIA's driver")]
)
def test_broken_driver_fails_only_a_job_that_requests_gpus(machine, init, fix):
    machine.add_gpus(2, H100).library_state["init"] = init
    assert fix in machine.get_only_problem("gpus", "fail", gpus=2)
    results = machine.run_checks(nproc_per_node=2)
    assert results.pop("gpus")["status"] == "warn"
    assert {
        result["status"] for result in results.values() if result["id"].startswith(("gpu", "p2p"))
    } == {"skip"}


def test_torch_counts_the_gpus_where_only_nvml_is_broken(machine):
    machine.add_gpus(2, H100).library_state["init"] = 18
    (machine.site_packages / "torch/__init__.py").write_text(
        "class cuda:\n    is_available = lambda: True\n    device_count = lambda: 2"
    )
    assert [
        machine.run_preflight(nproc_per_node=value).rank_count for value in ("gpu", "auto")
    ] == [2, 2]


def test_container_without_the_gpus(machine):
    machine.add_gpus(2, H100).write_files({".dockerenv": ""})
    machine.library_state["init"] = None
    assert "docker run --gpus all" in machine.get_only_problem("gpus", "fail", gpus=2)
    machine.library_state["libcuda"] = True  # NVIDIA_DRIVER_CAPABILITIES=compute
    assert machine.get_problems(gpus=2) == {}
    assert machine.run_preflight(gpus=2).uses_gpus


def test_hung_driver_does_not_hang_the_checks(machine, monkeypatch):
    monkeypatch.setattr(gpu_facts, "DRIVER_TIMEOUT_S", 0.5)
    machine.add_gpus(2, H100).library_state["init"] = "hang"
    assert "timed out after 0.5 s" in machine.get_only_problem("gpus", "fail", gpus=2)


def test_amd_gpus_are_neither_rejected_nor_reported_missing(machine):
    machine.write_files({"dev/kfd": ""})
    machine.env["SLURM_JOB_GPUS"] = "0,1"
    machine.install_torch("2.7.0+rocm6.3", hip="6.3.42131")
    preflight_result = machine.run_preflight(gpus=8)
    assert (preflight_result.rank_count, preflight_result.uses_gpus, len(machine.log_lines)) == (
        8,
        True,
        1,
    )
    assert not any("no GPU" in result["message"] for result in preflight_result.check_records)
    (machine.site_packages / "torch/__init__.py").write_text(
        "class cuda:\n    is_available = lambda: True\n    device_count = lambda: 6"
    )
    assert machine.run_preflight(gpus="all").rank_count == 6
    machine.install_torch("2.7.0+cpu")
    assert "not built for ROCm" in machine.get_only_problem("gpus", "warn", gpus=2)
    machine.install_torch("2.7.0+rocm6.3", hip="6.3.42131")
    (machine.root / "dev/kfd").unlink()
    assert "shows no GPU hardware" in machine.get_only_problem("gpus", "fail", gpus=2)


def test_torch_without_cuda(machine):
    machine.add_gpus(2, H100).install_torch("2.7.0+cpu")
    assert "built without CUDA" in machine.get_only_problem("gpus", "fail", gpus=2)
    preflight_result = machine.run_preflight(nproc_per_node="auto")
    assert (preflight_result.rank_count, preflight_result.uses_gpus) == (64, False)


def test_driver_must_have_the_major_version_of_torchs_cuda(machine):
    machine.add_gpus(1, H100).library_state.update(driver="525.60.13", cuda=12000)
    assert machine.get_problems(gpus=1) == {}
    machine.library_state.update(driver="515.65.01", cuda=11070)
    assert "update the driver to 525" in machine.get_only_problem("gpu-build", "fail", gpus=1)
    machine.get_only_problem("gpu-build", "warn")


@pytest.mark.parametrize(
    ("sm", "architectures", "status"),
    [
        (89, "sm_80 sm_86", "ok"),
        (80, "sm_86 sm_90", "fail"),
        (120, "sm_86 sm_90", "fail"),
        (120, "sm_86 sm_90 compute_90", "ok"),
        (103, "sm_90a sm_100a", "fail"),
        (103, "sm_90a sm_100f", "ok"),
        (120, "sm_90", "warn"),
        (120, "", "skip"),
    ],
)
def test_gpu_architecture_is_checked_against_the_torch_build(machine, sm, architectures, status):
    machine.add_gpus(1, H100, sm=sm).install_torch("2.7.0", "12.8", None, architectures)
    assert machine.run_checks(gpus=1)["gpu-build"]["status"] == status


def test_mixed_gpu_models_only_warn_unless_the_device_order_is_known(machine):
    machine.add_gpus(1, V100_PCIE).add_gpus(1, H100).install_torch(
        "2.8.0", "12.8", None, "sm_80 sm_90"
    )
    machine.get_only_problem("gpu-build", "warn", gpus=1)
    machine.env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    machine.get_only_problem("gpu-build", "fail", gpus=1)


def test_memory_used_by_other_processes_is_a_warning(machine):
    machine.add_gpus(1, H100, used_mb=60 << 10).add_gpus(2, H100)
    text = machine.get_only_problem("gpu-memory", "warn", gpus=2)
    assert "60 GB of GPU 0's 80 GB" in text
    assert "CUDA_VISIBLE_DEVICES=1,2" in text


@pytest.mark.parametrize(
    ("state", "check", "status", "expected_text"),
    [
        ({"ecc": 2}, "gpu-health", "warn", "2 uncorrected memory errors"),
        ({"pending": 1}, "gpu-health", "warn", "nvidia-smi -r -i 1"),
        ({"recovery": 1}, "gpu-health", "warn", "needs a reset"),
        ({"failed": 1}, "gpu-health", "warn", "could not remap"),
        ({"code": 15}, "gpu-health", "fail", "GPU 1 does not respond: GPU is lost"),
        ({"code": 4}, "gpus", "fail", "sees 1"),
        ({"compute_mode": 2}, "gpus", "fail", "Prohibited"),
        ({"compute_mode": 3, "processes": 1}, "gpu-memory", "warn", "one process at a time"),
        ({"mig": []}, "gpus", "fail", "MIG mode with no instance"),
    ],
)
def test_faulty_state_of_one_gpu_is_reported(machine, state, check, status, expected_text):
    machine.add_gpus(1, H100).add_gpus(1, H100, **state)
    assert expected_text in machine.get_only_problem(check, status, gpus=2)


def test_mig_instances(machine):
    machine.add_gpus(1, H100, mig=["MIG-1111", "MIG-2222"])
    machine.env["CUDA_VISIBLE_DEVICES"] = "MIG-2222,MIG-1111"
    assert machine.get_problems(gpus=1) == {}
    assert "NCCL needs whole GPUs" in machine.get_only_problem("gpus", "warn", gpus=2)
    assert machine.tested_settings == []


def test_xids_of_the_hardware_are_reported_and_those_of_programs_are_not(machine):
    now = int(time.monotonic() * 1e6)
    log = [
        f"4,900,{now},-;NVRM: Xid (PCI:0000:1a:00): 31, pid=77, name=python, Ch 00000008",
        f"4,901,{now},-;NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.",
    ]
    machine.add_gpus(2, RTX_4090).write_files({"dev/kmsg": "\n".join(log)})
    assert machine.get_only_problem("gpu-xid", "warn", gpus=2).startswith("GPU 1 reported Xid 79")
    assert machine.get_problems(gpus=1) == {}
    (machine.root / "dev/kmsg").unlink()
    results = machine.run_checks(gpus=2)
    assert (results["gpu-xid"]["status"], results["gpu-health"]["status"]) == ("skip", "skip")
