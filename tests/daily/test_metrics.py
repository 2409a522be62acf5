"""Prometheus metrics, scraped from a real run."""

import contextlib
import socket
import threading
import urllib.parse
import urllib.request

import psutil
import pytest
from harness import TOY, blame, wait_for
from prometheus_client.parser import text_string_to_metric_families

from launchpad.errors import LaunchpadError
from launchpad.monitoring.metrics import RunCollector
from launchpad.monitoring.metrics_server import MAX_CONNECTIONS, MetricsServer
from launchpad.record.lookup import create_run
from launchpad.record.writer import RunWriter
from launchpad.spec.load import load_job
from launchpad.supervisor.leader.monitors import Monitors


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        " ".join(
            [s.name.removeprefix("launchpad_"), *(v for k, v in s.labels.items() if k != "run")]
        ): s.value
        for family in families
        for s in family.samples
    }


@pytest.fixture
def occupied_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_metrics_show_a_restart_and_an_idle_scraper_does_not_block(launch, workspace):
    run = launch("--metrics-port=0", "--nproc-per-node=2", "--no-standby", TOY, "--hold-at=7")
    url = run.wait_for_event("metrics-served")["url"]
    port = urllib.parse.urlsplit(url).port
    listening = psutil.Process(run.process.pid).net_connections()
    assert {c.laddr.ip for c in listening if c.laddr.port == port} == {"127.0.0.1"}
    run.wait_for_output("holding in attempt 0")
    with socket.create_connection(("127.0.0.1", port)) as idle_connection:
        idle_connection.sendall(b"GET /met")
        run.kill_rank(1)
        run.wait_for_output("holding in attempt 1")
        expected = {
            "attempt": 1,
            "restarts_total": 1,
            "failures_total killed": 1,
            "stalled": 0,
            "checkpoint_step": 5,
            "rank_steps min": 1,
            "rank_steps max": 1,
        }
        wait_for(
            lambda: expected.items() <= scrape(url).items(), lambda: f"{expected}: {scrape(url)}"
        )
        assert scrape(url)["rank_ram_bytes max"] > 2**20
        (workspace.path / "go").touch()
        assert blame(run.finish()) == [("killed", [1]), (None, [])]
    assert "Traceback" not in run.output.partition("attempt 1 starts")[2]


def test_occupied_port_is_rejected_before_the_job_starts(workspace, occupied_port):
    result = workspace.cli("run", f"--metrics-port={occupied_port}", TOY)
    assert result.returncode == 3
    assert f"port {occupied_port} of 127.0.0.1: Address already in use" in result.stderr
    assert not (workspace.path / ".launchpad").exists()


def test_occupied_port_does_not_fail_a_requeued_job(here, occupied_port):
    monitors = Monitors(load_job([f"--metrics-port={occupied_port}", "train.py"], {}))
    with pytest.raises(LaunchpadError):
        monitors.prepare(is_requeued=False)
    monitors.prepare(is_requeued=True)


def create_recorded_run(rank_count):
    writer = RunWriter(create_run(None))
    writer.record("run-started")
    rank_status = {"state": "running", "where": None, "waiting": False, "ram_bytes": 5}
    writer.write_live_status(
        ranks=[{"rank": n, "steps": n, **rank_status} for n in range(rank_count)]
    )
    return contextlib.closing(writer)


def test_series_count_is_independent_of_the_rank_count(here):
    counts = []
    for rank_count in (2, 1000):
        with create_recorded_run(rank_count) as writer:
            samples = [s for m in RunCollector(writer.run_directory).collect() for s in m.samples]
        assert max(s.value for s in samples if s.name == "launchpad_rank_steps") == rank_count - 1
        counts.append(len(samples))
    assert counts[0] == counts[1]


def test_idle_connections_use_a_bounded_number_of_threads(here):
    with create_recorded_run(2) as writer, MetricsServer("127.0.0.1", 0) as server:
        server.serve(RunCollector(writer.run_directory))
        before = threading.active_count()
        with contextlib.ExitStack() as stack:
            for _ in range(MAX_CONNECTIONS + 10):
                last = stack.enter_context(socket.create_connection(server.server_address))
            assert last.recv(1) == b""
            assert threading.active_count() <= before + MAX_CONNECTIONS
        wait_for(lambda: threading.active_count() <= before, "the threads to end")
        assert scrape(server.url)["ranks running"] == 2
