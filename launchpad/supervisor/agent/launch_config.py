"""A node's launch configuration, and the commands and environments of torchrun and its ranks."""

import json
import os
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from launchpad import probe
from launchpad.code_snapshot.shell_script import CommandRewrite
from launchpad.probe.wire import CONFIG_VARIABLE
from launchpad.spec.job import JobSpec
from launchpad.supervisor.agent.rank_output import parse_stream_mask

PROBE_DIRECTORY = Path(probe.__file__).parent

# Disables torchrun's monitor loop, which would reap the ranks, and terminate the peers of a failed
# rank during a checkpoint save. The agent reaps and terminates them instead.
_INFINITE_INTERVAL_S = 10**9
_FORWARDED_OPTIONS = ("role", "event_log_handler", "logs_specs", "numa_binding", "local_addr")


@dataclass(frozen=True)
class LaunchConfig:
    """The settings that are the same for all attempts on a node."""

    spec: JobSpec
    run_id: str
    python: str
    rank_count: int
    env: dict[str, str]
    open_file_limit: int  # the user's RLIMIT_NOFILE; the agent has raised its own
    filters_scheduler_signals: bool = False  # set if the scheduler signals every process
    rewrite: CommandRewrite = field(default_factory=CommandRewrite)  # for an edited shell script

    @property
    def runs_python(self) -> bool:
        return self.spec.run_path or not self.spec.no_python


@dataclass(frozen=True)
class Placement:
    """A node's position in the job for one attempt.

    Each node's torchrun is configured as a single-node job, so that its standby can start and stop
    independently. The ranks rendezvous in node 0's TCPStore.
    """

    group_rank: int
    node_count: int
    first_rank: int
    world_size: int
    master_addr: str


class ReservedPort:
    """A port that is bound but not listening: TCPStore can bind it, but the OS won't assign it."""

    def __init__(self, requested_port: int = 0, *, is_public: bool = False) -> None:
        self.socket, interface = socket.socket(), "" if is_public else "127.0.0.1"
        if is_public and socket.has_dualstack_ipv6():
            self.socket.close()
            self.socket = socket.socket(socket.AF_INET6)
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        try:
            self.socket.bind((interface, requested_port))
        except OSError:
            self.socket.bind((interface, 0))
        # Set after `bind`, or two jobs that request the same port would both get it.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.number: int = self.socket.getsockname()[1]

    def close(self) -> None:
        self.socket.close()


def get_requested_port(spec: JobSpec) -> int:
    if spec.nodes > 1:
        return 0  # the RPC server listens on the configured port
    endpoint_port = (spec.rdzv_endpoint or "").rpartition(":")[2]
    if endpoint_port.isdecimal() and int(endpoint_port) < 2**16:
        return int(endpoint_port)
    return spec.master_port or 0


def build_torchrun_command(
    launch_config: LaunchConfig, port: ReservedPort, address: str, temp_directory: Path
) -> list[str]:
    """Return torchrun's argv. Flags use underscores, which every torch release accepts."""
    spec = launch_config.spec
    redirects = [
        f"{rank}:{mask}"
        for rank in range(launch_config.rank_count)
        if (mask := parse_stream_mask(spec.redirects, rank) | parse_stream_mask(spec.tee, rank))
    ]
    flags = {
        "nnodes": 1,
        "nproc_per_node": launch_config.rank_count,
        "max_restarts": 0,
        "monitor_interval": _INFINITE_INTERVAL_S,
        "rdzv_backend": "static",
        "rdzv_id": spec.rdzv_id or launch_config.run_id,
        "master_addr": "127.0.0.1",
        "master_port": port.number,
        "log_dir": spec.log_dir or temp_directory,
        "redirects": ",".join(redirects) or None,
        **{name: getattr(spec, name) for name in _FORWARDED_OPTIONS},
    }
    return [
        *(
            launch_config.python,
            str(PROBE_DIRECTORY / "bin" / "torchrun.py"),
            str(port.socket.fileno()),
        ),
        *(f"--{name}={value}" for name, value in flags.items() if value is not None),
        *(["--virtual_local_rank"] if spec.virtual_local_rank else []),
        "--no_python",
        *(sys.executable, "-I", "-S", str(PROBE_DIRECTORY / "start_rank.py"), address),
    ]


def build_torchrun_env(launch_config: LaunchConfig) -> dict[str, str]:
    return {name: value for name, value in launch_config.env.items() if not name.startswith("PET_")}


def build_script_arguments(
    launch_config: LaunchConfig, local_rank: int, args: Sequence[str]
) -> list[str]:
    arguments = [_expand_macros(argument, local_rank) for argument in args]
    if launch_config.spec.pass_local_rank:
        arguments.insert(0, f"{_detect_local_rank_flag(launch_config.spec.script)}={local_rank}")
    return arguments


def build_rank_command(
    launch_config: LaunchConfig, local_rank: int, args: Sequence[str]
) -> list[str]:
    spec = launch_config.spec
    argv = [
        _expand_macros(spec.script, local_rank),
        *build_script_arguments(launch_config, local_rank, args),
    ]
    if not launch_config.runs_python:
        return launch_config.rewrite.apply(argv)
    return [
        launch_config.env.get("PYTHON_EXEC", launch_config.python),
        "-u",
        *["-m"] * spec.module,
        *argv,
    ]


def _expand_macros(argument: str, local_rank: int) -> str:
    """Expand `${local_rank}`, which is torchrun's only macro."""
    return argument.replace("${local_rank}", str(local_rank))


def build_rank_env(
    launch_config: LaunchConfig, attempt_number: int, identity: Mapping[str, object]
) -> dict[str, str]:
    """Return the variables to add to the environment that torchrun gave a rank."""
    spec = launch_config.spec
    config = {
        **identity,
        "cwd": str(spec.cwd),
        "observe_only": spec.observe_only,
        "pass_local_rank": spec.pass_local_rank,
        "shielded": launch_config.filters_scheduler_signals,
        "own_package": spec.script.partition(".")[0] if spec.module else None,
    }
    user_pythonpath = (
        [launch_config.env["PYTHONPATH"]] if launch_config.env.get("PYTHONPATH") else []
    )
    return {
        **{name: value for name, value in launch_config.env.items() if name.startswith("PET_")},
        "TORCHELASTIC_RESTART_COUNT": str(attempt_number),
        "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts),
        "PYTHONPATH": os.pathsep.join([str(PROBE_DIRECTORY / "site"), *user_pythonpath]),
        CONFIG_VARIABLE: json.dumps(config),
    }


def build_placement_env(placement: Placement, local_rank: int, store_port: int) -> dict[str, str]:
    rank = placement.first_rank + local_rank
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), placement.world_size),
        "GROUP_RANK": placement.group_rank,
        "GROUP_WORLD_SIZE": placement.node_count,
        "MASTER_ADDR": placement.master_addr,
        "MASTER_PORT": store_port,
    }
    return {name: str(value) for name, value in variables.items()}


@cache  # a restart runs the same script, even if the file has been edited
def _detect_local_rank_flag(script_name: str) -> str:
    """Return `--local_rank` (before torch 2.0), unless the script has only `--local-rank`."""
    with suppress(OSError), open(shutil.which(script_name) or script_name, "rb") as script:
        source = script.read(1024 * 1024)
        if b"--local-rank" in source and b"--local_rank" not in source:
            return "--local-rank"
    return "--local_rank"
