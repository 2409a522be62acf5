"""The network interface and NCCL settings checks, on simulated hosts."""

import ctypes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from preflight.machines import ETH0, H100, LOOPBACK, write_files

from launchpad.preflight.facts.network import Interface
from launchpad.preflight.nccl_settings import NameFilter, NcclSettings, read_settings

NAMES = st.text("ethib01", min_size=1, max_size=4)


# What ncclGetUniqueId of NCCL 2.18 and 2.32 does with each value on such interfaces.
@pytest.mark.parametrize(
    ("value", "status"),
    [
        ("eth", "ok"),
        ("=eth0", "ok"),
        ("eth0:1", "ok"),
        ("nope,eth0", "ok"),
        ("x", "ok"),
        (",,", "ok"),
        ("nope", "fail"),
        ("=eth", "fail"),
        ("^eth,lo,down", "fail"),
        ("nope, eth0", "fail"),
        ("nope,=eth0", "fail"),
        ("^=", "fail"),
        ("bare0", "fail"),
        ("down0", "warn"),  # 2.18 selects it, 2.32 does not
    ],
)
def test_nccl_socket_ifname(machine, value, status):
    extra = (Interface("down0", False, ("10.8.0.1",)), Interface("bare0", True, ()))
    machine.network = machine.network._replace(interfaces=(LOOPBACK, ETH0, *extra))
    machine.add_gpus(2, H100).env["NCCL_SOCKET_IFNAME"] = value
    assert machine.run_checks(gpus=2)["network-interface"]["status"] == status


def test_a_variable_that_the_job_may_never_read_only_warns(machine):
    machine.env["NCCL_SOCKET_IFNAME"] = "ib0"
    assert "export NCCL_SOCKET_IFNAME=eth0" in machine.get_only_problem(
        "network-interface", "warn", nproc_per_node=2
    )
    machine.env = {**machine.env, "NCCL_SOCKET_IFNAME": "", "GLOO_SOCKET_IFNAME": "^lo"}
    assert "gloo requires exact names" in machine.get_only_problem(
        "network-interface", "fail", nproc_per_node=2
    )
    machine.get_only_problem("network-interface", "warn", nproc_per_node=1)
    for script in ("print('no group')", "env['GLOO_SOCKET_IFNAME'] = 'lo'; init_process_group()"):
        write_files(machine.cwd, {"train.py": script})
        machine.get_only_problem("network-interface", "warn", nproc_per_node=2)


def test_addresses_that_other_nodes_cannot_reach(machine):
    machine.add_gpus(1, H100).network = machine.network._replace(hostname_addresses=("127.0.1.1",))
    assert machine.get_problems(gpus=1) == {}
    text = machine.get_only_problem("network-interface", "warn", gpus=1, nodes=2)
    assert "resolves to 127.0.1.1" in text
    assert "export GLOO_SOCKET_IFNAME=eth0" in text
    machine.env["GLOO_SOCKET_IFNAME"] = "eth0"
    assert machine.get_problems(gpus=1, nodes=2) == {}
    bridge = Interface("virbr0", True, ("192.168.122.1",))
    machine.network = machine.network._replace(interfaces=(LOOPBACK, bridge, ETH0))
    assert "NCCL may use virbr0" in machine.get_only_problem(
        "network-interface", "warn", gpus=1, nodes=2
    )


@pytest.mark.parametrize(
    "rendezvous_options",
    [
        {"master_addr": "127.0.0.1"},
        {"master_addr": "::1"},
        {"rdzv_endpoint": "localhost:29400"},
        {"rdzv_endpoint": "[::1]:29400"},
    ],
)
def test_nodes_on_one_host_need_no_network(machine, rendezvous_options):
    machine.add_gpus(1, H100).add_adapter(0).network = machine.network._replace(
        hostname_addresses=("127.0.1.1",)
    )
    machine.env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    assert machine.get_problems(gpus=1, nodes=2).keys() == {"network-interface", "infiniband"}
    assert machine.get_problems(gpus=1, nodes=2, **rendezvous_options) == {}
    machine.env["GLOO_SOCKET_IFNAME"] = "lo"
    assert machine.get_problems(gpus=1, nodes=2, **rendezvous_options) == {}


@pytest.mark.parametrize(
    ("addresses", "expected_text"),
    [
        (("203.0.113.9", "10.0.0.5"), None),
        (("10.1.0.1",), None),
        (("10.2.0.1",), None),
        (("203.0.113.9",), "which no interface here has, so gloo would listen on loopback"),
        (("203.0.113.9", "127.0.1.1"), "resolves to 127.0.1.1"),
        (("172.17.0.1", "10.0.0.5"), "would listen on docker0"),
        ((), "does not resolve"),
    ],
)
def test_gloo_listens_on_the_first_address_of_the_name_that_the_host_has(
    machine, addresses, expected_text
):
    others = {"docker0": "172.17.0.1", "br-ex": "10.1.0.1", "veth0": "10.2.0.1"}
    interfaces = (
        LOOPBACK,
        ETH0,
        *(Interface(name, True, (address,)) for name, address in others.items()),
    )
    machine.network = machine.network._replace(interfaces=interfaces, hostname_addresses=addresses)
    if expected_text:
        assert expected_text in machine.get_only_problem("network-interface", "warn", nodes=2)
    else:
        assert machine.get_problems(nodes=2) == {}


def test_infiniband_is_skipped_for_a_job_without_gpus(machine):
    machine.add_adapter(0).env["NCCL_IB_DISABLE"] = "1"
    assert machine.run_checks(nodes=2)["infiniband"]["status"] == "skip"


@pytest.mark.parametrize(
    ("name", "value", "expected_text"),
    [
        ("NCCL_P2P_DISABLED", "1", "did you mean NCCL_P2P_DISABLE?"),
        ("NCCL_DISABLE_P2P", "1", "did you mean NCCL_P2P_DISABLE?"),
        ("NCCL_IB_ENABLE", "1", "did you mean NCCL_IB_DISABLE?"),
        ("NCCL_SOCKET_IFRAME", "eth0", "did you mean NCCL_SOCKET_IFNAME?"),
        ("NCCL_DEGUB", "INFO", "did you mean NCCL_DEBUG?"),
        ("nccl_debug", "INFO", "did you mean NCCL_DEBUG?"),
        ("NCLL_DEBUG", "INFO", "did you mean NCCL_DEBUG?"),
        ("GLOO_SOCKET_IFNAMES", "eth0", "did you mean GLOO_SOCKET_IFNAME?"),
        ("NCCL_P2P_DISABLE", "true", "numbers only"),
        ("NCCL_P2P_LEVEL", "nvl", "in capitals"),
    ],
)
def test_settings_that_would_be_ignored(machine, name, value, expected_text):
    machine.env[name] = value
    assert expected_text in machine.get_only_problem("nccl-settings", "warn")


def test_variables_of_images_and_plugins_pass_and_their_values_stay_private(machine):
    names = "NCCL_VERSION NV_LIBNCCL_PACKAGE NCCL_OFI_PROTOCOL NCCL_FASTRAK_IFNAME USE_NCCL"
    names += " AWS_OFI_NCCL_VERSION VLLM_NCCL_SO_PATH TORCH_NCCL_ASYNC_ERROR_HANDLING USE_GLOO"
    machine.env |= dict.fromkeys(names.split(), "private")
    results = machine.run_checks()
    assert results["nccl-settings"]["status"] == "ok"
    assert "private" not in str(results)


@pytest.mark.parametrize(
    "line",
    [
        b"NCCL_ALGO=Ring\r\n",
        b"\xef\xbb\xbfNCCL_ALGO=Ring",
        b"export NCCL_ALGO=Ring",
        b'NCCL_ALGO="Ring"',
    ],
)
def test_config_lines_that_nccl_misreads(machine, line):
    machine.add_gpus(1, H100)  # so that the version of NCCL is known
    machine.write_files({"etc/nccl.conf": b"# NCCL_DEBUG=INFO\n\n" + line})
    assert "in /etc/nccl.conf literally" in machine.get_only_problem("nccl-settings", "warn")


def test_precedence_of_settings(tmp_path):
    write_files(tmp_path, {"etc/nccl.conf": "NCCL_A=site\nNCCL_B=site\nNCCL_C==site\nNCCL_C=late"})
    write_files(tmp_path, {"own.conf": "NCCL_A=own\nNCCL_B=own"})
    env = {"NCCL_CONF_FILE": "/own.conf", "NCCL_A": "env"}
    assert [read_settings(tmp_path, env, (2, 23)).get(f"NCCL_{suffix}") for suffix in "ABC"] == [
        "env",
        "own",
        "=site",
    ]
    assert read_settings(tmp_path, env, (2, 22)).get("NCCL_B") == "site"


@settings(derandomize=True, deadline=None)
@given(st.lists(NAMES, min_size=1, max_size=3), NAMES)
def test_name_filter_matches_by_prefix_or_exactly_and_negates(entries, name):
    def matches(prefix):
        return NameFilter.parse(prefix + ",".join(entries)).matches(name)

    assert matches("") == name.startswith(tuple(entries)) != matches("^")
    assert matches("=") == (name in entries) != matches("^=")


@settings(derandomize=True, deadline=None)
@given(st.text(" -+x0189af", max_size=8))
def test_numbers_are_read_as_c_reads_them(text):
    strtoll = ctypes.CDLL(None).strtoll
    strtoll.restype = ctypes.c_longlong
    assert NcclSettings({"N": text}, {}).get_integer("N") == strtoll(text.encode(), None, 0)
