"""The order of workarounds, the user's settings and the cache, with mocked all-reduce tests."""

import sys

import pytest
from preflight.machines import H100, HUNG, PASSED, V100_PCIE

from launchpad.errors import PreflightError
from launchpad.preflight.all_reduce_runner import AllReduceResult, AllReduceTest
from launchpad.preflight.launch_checks import clear_communication_cache, retest_communication
from launchpad.preflight.workarounds import format_settings


def pass_only_with(name):
    return lambda env: PASSED if env.get(name) not in (None, "SYS") else HUNG


def retest(machine, preflight_result, **options):
    env = {**machine.env, **preflight_result.env}
    spec = machine.make_spec(gpus=2, **options)
    return retest_communication(
        spec, sys.executable, env, preflight_result, machine.log_lines.append, machine.root
    )


def test_workarounds_are_tried_cheapest_first_before_the_check_fails(machine):
    machine.add_gpus(2, H100).mock_all_reduce(lambda env: HUNG)
    with pytest.raises(PreflightError, match="no workaround was found"):
        machine.run_preflight(gpus=2)
    assert list(map(format_settings, machine.tested_settings)) == [
        "",
        "NCCL_CUMEM_HOST_ENABLE=0",
        "NCCL_P2P_LEVEL=NVL",
        "NCCL_P2P_DISABLE=1",
        "NCCL_P2P_DISABLE=1 NCCL_CUMEM_HOST_ENABLE=0",
        "NCCL_SHM_DISABLE=1",
        "NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1",
        "",
    ]
    assert machine.run_preflight(nproc_per_node=2).env == {}
    (machine.cwd / "train.py").write_text("import os\nos.environ['NCCL_ALGO'] = 'Ring'")
    machine.get_only_problem("p2p", "warn", gpus=2)


def test_workarounds_without_effect_are_not_tried(machine):
    machine.add_gpus(2, V100_PCIE).install_torch("2.5.1", "12.4", "2.21.5", "sm_70 sm_80")
    machine.env["NCCL_P2P_DISABLE"] = "1"
    machine.mock_all_reduce(pass_only_with("NCCL_SHM_DISABLE"))
    assert machine.run_preflight(gpus=2).env == {"NCCL_SHM_DISABLE": "1"}
    assert machine.tested_settings == [{}, {"NCCL_SHM_DISABLE": "1"}, {}]


@pytest.mark.parametrize("source", ["environment", "etc/nccl.conf", "own.conf"])
def test_the_users_setting_is_never_overridden(machine, source):
    machine.add_gpus(2, V100_PCIE).install_torch("2.7.0", "12.8", "2.26.2", "sm_70 sm_80")
    machine.mock_all_reduce(pass_only_with("NCCL_P2P_DISABLE"))
    machine.env["NCCL_CONF_FILE"] = "/own.conf"
    if source == "environment":
        machine.env["NCCL_P2P_LEVEL"] = "SYS"
    else:
        machine.write_files({source: "# site\nNCCL_P2P_LEVEL=SYS"})
    assert machine.run_preflight(nproc_per_node=2).env == {}
    text = machine.get_only_problem("p2p", "fail", gpus=2)
    assert "not applied: it overrides NCCL_P2P_LEVEL=SYS" in text
    assert "export NCCL_P2P_DISABLE=1" in text


def test_infiniband_is_never_disabled_automatically(machine):
    machine.add_gpus(2, H100).add_adapter(0).mock_all_reduce(pass_only_with("NCCL_IB_DISABLE"))
    assert machine.run_preflight(nproc_per_node=2).env == {}
    assert "replaces InfiniBand" in machine.log_lines[1]


def test_observe_only_reports_the_workaround_and_changes_nothing(machine):
    machine.add_gpus(2, H100).mock_all_reduce(pass_only_with("NCCL_P2P_LEVEL"))
    preflight_result = machine.run_preflight(gpus=2, observe_only=True)
    assert preflight_result.env == {}
    assert "export NCCL_P2P_LEVEL=NVL" in machine.log_lines[1]
    assert retest(machine, preflight_result, observe_only=True) == {}


@pytest.mark.parametrize("faster_with", ["NCCL_P2P_DISABLE", "nothing"])
def test_slow_start_causes_neither_a_workaround_nor_a_failure(machine, faster_with):
    machine.add_gpus(2, H100)
    machine.mock_all_reduce(
        lambda env: PASSED if machine.extended_timeout or faster_with in env else HUNG
    )
    assert machine.run_preflight(gpus=2).env == {}
    assert "passed on a second try" in machine.log_lines[1]
    machine.tested_settings.clear()
    assert (machine.get_problems(gpus=2), machine.tested_settings) == ({}, [])


@pytest.mark.parametrize(
    ("all_reduce_test", "status"),
    [
        (AllReduceTest(AllReduceResult.NOT_RUN, "CUDA out of memory"), "skip"),
        (AllReduceTest(AllReduceResult.NO_CUDA, "Error 802: system not yet initialized"), "warn"),
        (HUNG._replace(is_unkillable=True), "fail"),
    ],
)
def test_inconclusive_result_ends_the_search_and_is_not_cached(machine, all_reduce_test, status):
    machine.add_gpus(2, H100).mock_all_reduce(lambda env: all_reduce_test)
    assert [machine.run_checks(gpus=2)["p2p"]["status"] for _ in range(2)] == [status] * 2
    assert machine.tested_settings == [{}, {}]


def test_gloo_job_skips_the_communication_test(machine):
    (machine.cwd / "train.py").write_text("init_process_group('gloo')")
    assert machine.add_gpus(2, H100).run_checks(gpus=2)["p2p"]["status"] == "skip"
    assert machine.run_checks(gpus=2, args=("--backend", "nccl"))["p2p"]["status"] == "ok"


def test_a_pass_is_cached_until_its_conditions_change(machine):
    machine.add_gpus(3, H100)
    changes = [
        lambda: None,
        lambda: machine.library_state.update(driver="575.51.03"),
        lambda: machine.install_torch("2.7.0+cu128", "12.8", "2.27.3", "sm_80 sm_90"),
        lambda: machine.env.update(CUDA_VISIBLE_DEVICES="1,2"),
        lambda: machine.write_files({"etc/nccl.conf": "NCCL_ALGO=Ring"}),
        lambda: machine.write_files({"proc/sys/kernel/random/boot_id": "boot-2"}),
        lambda: clear_communication_cache(
            machine.make_spec(), sys.executable, machine.env, machine.root
        ),
    ]
    for count, change in enumerate(changes, 1):
        change()
        machine.run_preflight(gpus=2)
        machine.run_preflight(gpus=2)
        assert len(machine.tested_settings) == count


def test_cached_workaround_is_applied_until_doctor_passes_without_it(machine):
    machine.add_gpus(2, H100).mock_all_reduce(pass_only_with("NCCL_P2P_DISABLE"))
    machine.run_preflight(gpus=2)
    machine.tested_settings.clear()
    machine.mock_all_reduce(lambda env: PASSED)
    assert (machine.run_preflight(gpus=2).env, machine.tested_settings) == (
        {"NCCL_P2P_DISABLE": "1"},
        [],
    )
    assert machine.run_checks(gpus=2, thorough=True)["p2p"]["status"] == "ok"
    assert (machine.run_preflight(gpus=2).env, machine.tested_settings) == ({}, [{}])


@pytest.mark.parametrize(
    "content",
    ["", "[]", '{"remedy": {"PATH": "/"}, "bytes_per_s": 1, "outcome": "hung", "detail": ""}'],
)
def test_corrupt_cache_entry_repeats_the_test(machine, tmp_path, content):
    machine.add_gpus(2, H100).run_preflight(gpus=2)
    [entry] = (tmp_path / "cache").rglob("*.json")
    entry.write_text(content)
    assert (machine.run_preflight(gpus=2).env, len(machine.tested_settings)) == ({}, 2)


def test_unwritable_cache_is_ignored(machine):
    machine.add_gpus(2, H100).env["XDG_CACHE_HOME"] = str(machine.cwd / "train.py")
    assert machine.get_problems(gpus=2) == {}


def test_retest_ignores_the_cache_and_extends_the_active_workaround(machine):
    preflight_result = machine.add_gpus(2, H100).run_preflight(gpus=2)
    assert retest(machine, preflight_result) == {}
    machine.mock_all_reduce(pass_only_with("NCCL_P2P_LEVEL"))
    assert retest(machine, preflight_result) == {"NCCL_P2P_LEVEL": "NVL"}
    preflight_result = machine.run_preflight(gpus=2)
    assert preflight_result.env == {"NCCL_P2P_LEVEL": "NVL"}
    machine.mock_all_reduce(pass_only_with("NCCL_P2P_DISABLE"))
    assert retest(machine, preflight_result) == {"NCCL_P2P_DISABLE": "1"}
    assert retest(machine, preflight_result, skip_checks="p2p") == {}


def test_retest_without_gpus_does_nothing(machine):
    assert (retest(machine, machine.run_preflight(gpus=2)), machine.tested_settings) == ({}, [])


def test_p2p_disable_is_a_warning_with_nvlink_but_not_with_pcie(machine):
    machine.add_gpus(2, H100).env["NCCL_P2P_DISABLE"] = "1"
    text = machine.get_only_problem("p2p", "warn", gpus=2)
    assert "leaves NVLink unused" in text
    assert "450.0 GB/s" in text
    for gpu in machine.library_state["gpus"]:
        del gpu["nvlinks"]
    assert machine.get_problems(gpus=2) == {}
