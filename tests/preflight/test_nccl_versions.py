"""Behaviour that depends on the version of NCCL, of torch's backend, or of NVML."""

import os
import pwd
import sys

import pytest
from harness import free_port
from preflight.machines import H100, write_files

from launchpad.preflight.all_reduce_runner import AllReduceResult, StoreAddress, run_all_reduce_test
from launchpad.preflight.nccl_settings import read_settings


@pytest.mark.parametrize(
    ("version", "expected_value"),
    [
        ((2, 30, 2), "passwd\r"),
        ((2, 30, 3), "variable"),
        ((2, 32, 3), "variable"),
        (None, "variable"),
    ],
)
def test_configuration_file_is_read_as_that_nccl_version_does(tmp_path, version, expected_value):
    passwd_home = pwd.getpwuid(os.getuid()).pw_dir.lstrip("/")
    write_files(tmp_path / passwd_home, {".nccl.conf": b"NCCL_SOCKET_IFNAME=passwd\r\n"})
    write_files(tmp_path / "other-home", {".nccl.conf": b"NCCL_SOCKET_IFNAME=variable\r\n"})
    settings = read_settings(tmp_path, {"HOME": "/other-home"}, version)
    assert settings.get("NCCL_SOCKET_IFNAME") == expected_value


def test_crlf_interface_name_passes_with_a_recent_nccl(machine):
    machine.add_gpus(2, H100).install_torch("2.16.0+cu128", "12.8", "2.32.3", "sm_80 sm_90")
    machine.write_files({"etc/nccl.conf": b"NCCL_SOCKET_IFNAME=eth0\r\n"})
    assert machine.get_problems(gpus=2) == {}


@pytest.mark.parametrize(
    ("action", "expected_text"),
    [
        (2, "reboot the node"),
        (4, "nvidia-smi -r"),
        (5, "IMEX"),
        (7, "reboot"),
        (99, "nvidia-smi -r"),
    ],
)
def test_fix_matches_the_recovery_action(machine, action, expected_text):
    machine.add_gpus(1, H100, recovery=action)
    text = machine.get_only_problem("gpu-health", "warn", gpus=1)
    assert expected_text in text
    assert ("nvidia-smi -r" in text) == (expected_text == "nvidia-smi -r")


def test_communication_test_sets_local_rank_to_each_ranks_device(machine):
    """nccl2 binds the device LOCAL_RANK, whatever `set_device` has selected."""
    machine.make_spec()
    store_address = StoreAddress("127.0.0.1", free_port(), first_rank=0, world_size=2)
    env = machine.env | {"LOCAL_RANK": "5", "GLOO_SOCKET_IFNAME": "lo"}
    assert (
        run_all_reduce_test(sys.executable, env, 2, True, store_address=store_address).outcome
        is AllReduceResult.PASSED
    )
    assert sorted((machine.site_packages / "devices").read_text().splitlines()) == ["0 0", "1 1"]
