"""Multi-node jobs, with all agents on this host and no scheduler."""

import os
import secrets
import signal
import socket
import threading

import psutil
import pytest
from harness import TOY, blame, free_port, wait_for

# Not a literal: the code snapshot of a job in this repository includes this file.
SECRET = {"LAUNCHPAD_SECRET": secrets.token_hex()}
EXPECTED_FINAL_LINE = "finished with 17.50792694091797"


@pytest.fixture
def start_node(launch):
    default_port = free_port()

    def start(node_rank, *args, script=TOY, port=default_port, env=SECRET, options=()):
        placement_options = ("--nnodes=2", f"--node_rank={node_rank}", f"--master_port={port}")
        return launch(*placement_options, *options, script, *args, env=env)

    start.port = default_port
    return start


def release_ranks(workspace):
    (workspace.path / "go").touch()


def test_a_killed_rank_restarts_all_nodes_from_standby(start_node, workspace):
    agent, leader = start_node(1, "--hold-at=7"), start_node(0, "--hold-at=7")
    leader.wait_for_standby()
    leader.kill_rank(1)
    leader.wait_for_output("holding in attempt 1")
    release_ranks(workspace)
    report = leader.finish()
    assert agent.process.wait(30) == 0
    assert blame(report) == [("killed", [1]), (None, [])]
    assert report["attempts"][1]["from_standby"]
    assert f"[rank 1] {EXPECTED_FINAL_LINE}" in agent.output
    assert "attempt 1 starts after step 5" in workspace.cli("logs", "--rank=1").stdout
    assert not any(
        SECRET["LAUNCHPAD_SECRET"].encode() in file.read_bytes()
        for file in leader.folder.path.rglob("*")
        if file.is_file()
    )
    workspace.wait_until_no_processes()


def test_hang_is_diagnosed_across_nodes(start_node):
    options = ("--idle-timeout=4", "--no-standby", "--resume-with=--start-from {checkpoint}")
    agent, leader = (start_node(n, "--fault=hang", options=options) for n in (1, 0))
    report = leader.finish()
    assert blame(report) == [("rank-stalled", [1]), (None, [])]
    assert (
        "rank 0 waits in all_reduce"
        in report["attempts"][0]["diagnosis"]["summary"] + leader.output
    )
    assert agent.process.wait(30) == 0


def test_killed_agent_and_killed_leader_can_be_replaced(start_node, workspace):
    args, options = ("--hold-at=7",), ("--no-standby",)
    agent, leader = start_node(1, *args, options=options), start_node(0, *args, options=options)
    leader.wait_for_output("holding in attempt 0")
    agent.process.kill()
    leader.wait_for_output("waiting for node 1 to come back")
    agent = start_node(1, *args, options=options)
    leader.wait_for_output("holding in attempt 1")

    leader.process.kill()
    agent.wait_for_output("lost node 0")
    resumed = workspace.start("resume", env=SECRET)
    resumed.wait_for_output("holding in attempt 2")
    release_ranks(workspace)
    assert blame(resumed.finish()) == [("node-lost", [1]), ("node-lost", []), (None, [])]
    assert EXPECTED_FINAL_LINE in resumed.output
    assert agent.process.wait(30) == 0


class TcpRelay:
    """A TCP relay on loopback that can simulate a network partition."""

    def __init__(self, port, target):
        self.target, self.is_partitioned, self.sockets = target, False, []
        self.listener = socket.create_server(("127.0.0.2", port))
        threading.Thread(target=self.accept_connections, daemon=True).start()

    def accept_connections(self):
        while True:
            try:
                client, _ = self.listener.accept()
            except OSError:
                return
            upstream = socket.socket()
            self.sockets += [client, upstream]
            if self.is_partitioned or upstream.connect_ex(self.target):
                client.close()
                continue
            for pair in ((client, upstream), (upstream, client)):
                threading.Thread(target=self.forward_data, args=pair, daemon=True).start()

    def forward_data(self, source, sink):
        try:
            while data := source.recv(1 << 16):
                if not self.is_partitioned:
                    sink.sendall(data)
        except OSError:
            return

    def close(self):
        for connection in (self.listener, *self.sockets):
            connection.close()


def test_rpc_partition_alone_stops_no_rank(start_node, workspace):
    relay = TcpRelay(start_node.port, ("127.0.0.1", start_node.port))
    try:
        leader = start_node(0, "--hold-at=7", options=("--no-standby",))
        agent = start_node(1, "--hold-at=7", options=("--no-standby", "--master_addr=127.0.0.2"))
        leader.wait_for_output("holding in attempt 0")
        relay.is_partitioned = True
        partitioned_at = (
            leader.folder.read_live_status()["time"]
            if leader.folder.read_live_status()
            else leader.events()[-1]["time"]
        )
        leader.wait(
            lambda: leader.folder.read_live_status().get("time", 0) > partitioned_at + 18,
            "the heartbeat timeout",
        )
        relay.is_partitioned = False
        leader.wait(
            lambda: leader.folder.read_live_status()["silent_nodes"] == [], "the reconnection"
        )
        release_ranks(workspace)
        assert blame(leader.finish()) == [(None, [])]
        assert agent.process.wait(30) == 0
    finally:
        relay.close()


def test_suspended_node_is_lost_and_rejoins(start_node, workspace):
    agent, leader = (start_node(n, "--hold-at=7", options=("--no-standby",)) for n in (1, 0))
    leader.wait_for_output("holding in attempt 0")
    agent_process = psutil.Process(agent.process.pid)
    suspended = [agent_process, *agent_process.children(recursive=True)]
    for process in suspended:
        process.suspend()
    leader.wait_for_output("waiting for node 1 to come back")
    for process in reversed(suspended):
        process.resume()
    leader.wait_for_output("holding in attempt 1")
    release_ranks(workspace)
    assert blame(leader.finish()) == [("node-lost", [1]), (None, [])]


def test_wrong_secret_and_malformed_data_do_not_affect_the_leader(start_node, workspace):
    leader = start_node(0)
    foreign_agent = start_node(1, env={"LAUNCHPAD_SECRET": "not the secret of this job"})
    foreign_agent.wait_for_output("joining node 0")
    leader.wait_for_event("checks")
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01"
    for payload in (
        os.urandom(4096),
        greeting + b"NULL" + bytes(48),
        greeting + b"CURVE" + os.urandom(999),
    ):
        with socket.create_connection(("127.0.0.1", start_node.port)) as connection:
            connection.sendall(payload)
    foreign_agent.wait_for_output("If it is up, give every node the same")
    assert leader.events("attempt-started") == []
    foreign_agent.process.send_signal(signal.SIGINT)
    assert foreign_agent.process.wait(30) == 130
    start_node(1)
    assert blame(leader.finish()) == [(None, [])]


def test_nodes_without_node_rank_rendezvous_and_keep_their_arguments(launch, workspace):
    script = workspace.write(
        "show.py",
        """
        import os, sys
        names = "RANK LOCAL_RANK WORLD_SIZE GROUP_RANK LOCAL_WORLD_SIZE LAUNCHPAD_SECRET".split()
        print("sees", sys.argv[1], *map(os.environ.get, names))
        """,
    )
    placement_options = (
        "--nnodes=2",
        "--rdzv_backend=c10d",
        f"--rdzv_endpoint=localhost:{free_port()}",
    )
    env = {"XDG_CONFIG_HOME": str(workspace.path / "config")}
    leader = launch(*placement_options, "--nproc_per_node=2", script, "a", env=env)
    leader.wait_for_event("checks")
    agent = launch(*placement_options, script, "b", env=env)
    leader.finish()
    assert agent.process.wait(30) == 0
    assert "sees a 1 1 3 0 2 None" in leader.output
    assert "sees b 2 0 3 1 1 None" in agent.output
    assert (workspace.path / "config/launchpad/secret").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("failing_node", [0, 1])
def test_preflight_failure_on_one_node_ends_all_nodes(start_node, failing_node):
    runs = [start_node(n, script="missing.py" if n == failing_node else TOY) for n in (0, 1)]
    assert runs[0].finish(exit_code=3)["state"] == "failed"
    wait_for(lambda: runs[1].process.poll() == 3, "the other node to exit")
    assert all("missing.py" in run.output for run in runs)


def test_ctrl_c_on_any_node_cancels_the_job(start_node):
    agent, leader = (start_node(n, "--hold-at=7") for n in (1, 0))
    leader.wait_for_output("holding in attempt 0")
    agent.process.send_signal(signal.SIGINT)
    assert leader.finish(exit_code=130)["state"] == "cancelled"
    assert agent.process.wait(30) == 130
