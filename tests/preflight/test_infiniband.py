"""The InfiniBand and RoCE check, on simulated hosts."""

import shutil

import pytest
from preflight.machines import H100

TWO_NODES = {"gpus": 1, "nodes": 2}


@pytest.fixture
def node(machine):
    return machine.add_gpus(1, H100).add_adapter(0).add_adapter(1)


def get_warning(machine):
    return machine.get_only_problem("infiniband", "warn", **TWO_NODES)


@pytest.mark.parametrize(
    ("port", "expected_text"),
    [
        ({"state": "2: INIT"}, "subnet manager"),
        ({"state": "1: DOWN", "received": 9000}, "mlx5_2:1 is DOWN (Polling)"),
        ({"rate": "200 Gb/sec (2X NDR)"}, "NCCL_IB_HCA=^=mlx5_2"),
        ({"rate": "25 Gb/sec (1X EDR)", "board": "other"}, "four lanes"),
    ],
)
def test_faulty_link_is_reported_unless_excluded(node, port, expected_text):
    assert expected_text in get_warning(node.add_adapter(2, **port))
    node.env["NCCL_IB_HCA"] = "^=mlx5_2"
    assert node.get_problems(**TWO_NODES) == {}


@pytest.mark.parametrize(
    ("hca_filter", "expected_text"),
    [
        ("mlx4_0", "matches none of mlx5_0:1"),
        ("mlx5_0:2", "would use sockets"),
        ("=mlx5_0,mlx5_7", "mlx5_7 matches none"),
        ("mlx5_0,mlx5_1", "also selects mlx5_10:1"),
        ("=mlx5_0,mlx5_3", "mlx5_3:1 is DOWN"),
        ("=mlx5_3", "no port is active"),
        ("=mlx5_0,mlx5_4", "mixes InfiniBand and RoCE"),
    ],
)
def test_nccl_ib_hca_problems_are_reported(node, hca_filter, expected_text):
    node.add_adapter(10).add_adapter(3, state="1: DOWN").add_adapter(4, link="Ethernet")
    node.env["NCCL_IB_HCA"] = hca_filter
    assert expected_text in get_warning(node)


def test_check_fails_if_the_job_cannot_fall_back_to_sockets(node):
    node.env |= {"NCCL_IB_HCA": "mlx4", "NCCL_NET": "IB"}
    node.get_only_problem("infiniband", "fail", **TWO_NODES)


def test_devices_missing_from_a_container(node):
    shutil.rmtree(node.root / "dev/infiniband")
    node.write_files({".dockerenv": ""})
    assert "--device=/dev/infiniband" in get_warning(node)
    node.env["KUBERNETES_SERVICE_HOST"] = "kubernetes.invalid"
    assert "device plugin" in get_warning(node)


def test_adapter_without_its_driver(machine):
    machine.add_gpus(1, H100).add_pci_device(["pci0000:00", "0000:00:09.0"], "0x15b3", "0x020700")
    assert "modprobe" in get_warning(machine)


@pytest.mark.parametrize(
    ("device_count", "expected_text"), [(None, "cannot be loaded"), (0, "has no driver")]
)
def test_verbs_library(node, device_count, expected_text):
    node.library_state["verbs_devices"] = device_count
    assert f"libibverbs {expected_text}" in get_warning(node)


def test_memlock_matters_without_the_capability(node):
    node.system["memlock_bytes"] = (65536, 65536)
    assert "limited to 64 KB" in get_warning(node)
    node.write_files({"proc/self/status": "CapEff:\t0000000000004000"})
    assert node.get_problems(**TWO_NODES) == {}


def test_gpudirect_by_module_or_by_dma_buf(node):
    shutil.rmtree(node.root / "sys/module")
    assert "modprobe nvidia-peermem" in get_warning(node)
    node.write_files(
        {
            "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64",
            "proc/sys/kernel/osrelease": "5.15.0-138-generic",
        }
    )
    assert node.get_problems(**TWO_NODES) == {}


@pytest.mark.parametrize(
    ("nccl", "index", "expected_text"),
    [
        ("2.20.5", None, "export NCCL_IB_GID_INDEX=3"),
        ("2.20.5", "3", None),
        ("2.20.5", "2", "RoCE v1"),
        ("2.20.5", "4", "no routable address"),
        ("2.21.5", None, None),
        ("2.21.5", "3", "unset NCCL_IB_GID_INDEX"),
    ],
)
def test_roce_gid(machine, nccl, index, expected_text):
    machine.add_gpus(1, H100).add_adapter(0, link="Ethernet").install_torch(
        "2.4.0", "12.1", nccl, "sm_80 sm_90"
    )
    machine.env |= {"NCCL_IB_GID_INDEX": index} if index else {}
    assert (
        expected_text in get_warning(machine)
        if expected_text
        else machine.get_problems(**TWO_NODES) == {}
    )


def test_ib_disable_is_a_warning_only_for_a_multi_node_job(node):
    node.env["NCCL_IB_DISABLE"] = "1"
    assert "over sockets, instead of mlx5_0:1, mlx5_1:1" in get_warning(node)
    assert node.run_checks(gpus=1, thorough=True)["infiniband"]["status"] == "skip"
