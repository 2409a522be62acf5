"""Complete simulated hosts: healthy ones pass, and known incidents get the expected result."""

import pytest
from preflight.machines import GB, H100, HUNG, PASSED, RTX_4090, V100_PCIE

from launchpad.errors import LaunchpadError, PreflightError
from launchpad.preflight.all_reduce_runner import AllReduceResult, AllReduceTest
from launchpad.preflight.facts.system import DiskSpace


def test_healthy_workstation_logs_one_line(machine):
    machine.add_gpus(2, RTX_4090, acs_control=0x1D, iommu="DMA-FQ", used_mb=1500).set_ram(64)
    machine.system["cpu_count"] = 16
    preflight_result = machine.run_preflight(gpus=2)
    assert (preflight_result.rank_count, preflight_result.uses_gpus, preflight_result.env) == (
        2,
        True,
        {},
    )
    [line] = machine.log_lines
    assert "2 x NVIDIA GeForce RTX 4090" in line
    assert "7.5 GB/s" in line
    assert "\n" not in line


def test_healthy_nvlink_host_passes_every_check_that_applies(machine):
    results = machine.add_gpus(8, H100, switch=True).run_checks(gpus=8, thorough=True)
    assert {name for name, result in results.items() if result["status"] != "ok"} <= {
        "infiniband",
        "stacks",  # depends on the real kernel
    }
    assert results["python"]["message"].endswith("torch 2.7.0+cu128, NCCL 2.26.2")


def test_healthy_infiniband_host_with_a_spare_and_a_storage_port(machine):
    machine.add_gpus(8, H100, switch=True)
    for number in range(8):
        machine.add_adapter(number)
    machine.add_adapter(8, state="1: DOWN", rate="10 Gb/sec (4X SDR)")
    machine.add_adapter(9, link="Ethernet", rate="100 Gb/sec (4X EDR)", board="MT_0000000359")
    results = machine.run_checks(gpus=8, nodes=4)
    assert {result["status"] for result in results.values()} == {"ok"}
    assert "8 ports of InfiniBand at 400 Gb/s" in results["infiniband"]["message"]


@pytest.mark.parametrize("options", [{"gpus": 4}, {"nproc_per_node": 4}])
def test_four_4090s_on_driver_525_get_p2p_turned_off(machine, options):
    machine.add_gpus(4, RTX_4090, p2p=True).library_state.update(driver="525.60.13", cuda=12000)
    machine.install_torch("1.13.1+cu117", "11.7", None, "sm_37 sm_50 sm_60 sm_70 sm_75 sm_80 sm_86")
    machine.mock_all_reduce(lambda env: PASSED if env.get("NCCL_P2P_DISABLE") == "1" else HUNG)
    assert machine.run_preflight(**options).env == {"NCCL_P2P_DISABLE": "1"}
    text = machine.get_only_problem("p2p", "warn", **options)
    assert "With NCCL_P2P_DISABLE=1 it gives correct values at 7.5 GB/s" in text
    assert "up to 31.5 GB/s" in text
    assert "driver 525.60.13" in text
    assert "no NVLink; the GPUs are connected through the CPU's PCIe host bridge" in text
    assert "ACS" not in text


def test_job_that_needs_96_gb_on_a_host_with_32(machine):
    machine.add_gpus(1, RTX_4090).set_ram(32)
    with pytest.raises(PreflightError, match=r"needs 96 GB of host RAM.*RAM is 32 GB") as error:
        machine.run_preflight(gpus=1, ram_per_rank="96G")
    assert "a machine with 96 GB" in error.value.fix
    assert "--skip-checks host-ram" in error.value.fix
    warning_text = machine.get_only_problem("host-ram", "warn", gpus=1, peak_bytes=29 * GB)
    assert "29 GB of host RAM (not GPU memory)" in warning_text
    assert machine.get_problems(gpus=1, peak_bytes=12 * GB) == {}


def test_four_gpus_in_default_docker_behind_a_switch_with_acs(machine):
    machine.add_gpus(4, V100_PCIE, switch=True, acs_control=0x1D, iommu="DMA").write_files(
        {".dockerenv": ""}
    )
    machine.install_torch("1.12.1+cu113", "11.3", None, "sm_37 sm_50 sm_60 sm_70 sm_75 sm_80 sm_86")
    machine.system["shm"] = DiskSpace(64 << 20, 64 << 20, True)

    def all_reduce(env):
        if "NCCL_P2P_DISABLE" not in env:
            return HUNG
        return (
            PASSED
            if "NCCL_SHM_DISABLE" in env
            else AllReduceTest(AllReduceResult.FAILED, "No space left")
        )

    machine.mock_all_reduce(all_reduce)
    assert machine.run_preflight(gpus=4).env == {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
    problems = machine.get_problems(gpus=4)
    assert problems.keys() == {"p2p", "shm"}
    assert "docker run --shm-size=2g" in problems["shm"]["fix"]
    evidence = "\n".join(problems["p2p"]["evidence"])
    for expected_text in (
        "a PCIe switch",
        "setpci -s 0000:00:01.0",
        "IOMMU",
        "/dev/shm has only 64 MB",
    ):
        assert expected_text in evidence


def test_unreadable_acs_state_is_not_reported_as_disabled(machine):
    machine.add_gpus(2, V100_PCIE).mock_all_reduce(lambda env: HUNG)
    for config in machine.root.rglob("config"):
        config.write_bytes(config.read_bytes()[:64])
    assert "only root can see whether ACS is on" in machine.get_only_problem("p2p", "fail", gpus=2)
    machine.write_files({"proc/cpuinfo": "flags\t: fpu hypervisor lahf_lm"})
    assert "virtual machine: ACS must stay on" in machine.get_only_problem("p2p", "fail", gpus=2)


def test_skipped_checks_do_not_prevent_the_launch(machine):
    machine.add_gpus(2, H100).set_ram(8)
    preflight_result = machine.run_preflight(
        gpus=4, ram_per_rank="96G", skip_checks="GPUs, host_ram,p2p"
    )
    assert {
        result["id"] for result in preflight_result.check_records if "--skip" in result["message"]
    } == {
        "gpus",
        "host-ram",
        "p2p",
    }
    assert (preflight_result.rank_count, machine.tested_settings) == (4, [])
    machine.log_lines.clear()
    assert machine.run_preflight(gpus="all", script="missing.py", skip_checks="all").rank_count == 2
    assert machine.log_lines == []


def test_unknown_check_id_suggests_the_closest_one(machine):
    with pytest.raises(LaunchpadError, match="no check 'hostram'") as error:
        machine.run_preflight(skip_checks="hostram")
    assert error.value.fix.startswith("did you mean host-ram?")
    assert error.value.exit_code == 2
