"""Reads the Slurm allocation from the environment, and starts launchpad on its nodes with srun."""

import os
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launchpad.errors import LaunchpadError
from launchpad.host.slurm_step import get_srun_step_id
from launchpad.rpc.secret import SECRET_VARIABLE
from launchpad.spec.job import JobSpec
from launchpad.units import pluralize

SRUN_ARGUMENTS = (
    "--ntasks-per-node=1",
    "--export=ALL",  # otherwise srun inherits sbatch's --export=NONE, and PATH is unset
    "--kill-on-bad-exit=0",  # the leader must exit last, after recording the result
    "--wait=120",  # kill remaining tasks 120 s after the first one exits
)
_FIRST_PORT, _PORT_COUNT = 20000, 9000  # below torchrun's defaults, and the ephemeral range
# A script written for one task per GPU sets these variables. They would reduce the resources of
# launchpad's single task per node.
_PER_TASK_VARIABLE = re.compile(
    r"(SLURM|SRUN)_(\w+_PER_TASK|NTASKS_PER_\w+|GPU_BIND|TRES_BIND|DISTRIBUTION)"
)


@dataclass(frozen=True)
class Allocation:
    job_id: str
    restart_count: int  # number of times that the job has been requeued
    node_count: int
    is_on_compute_node: bool  # salloc's shell may be on the login node
    step_id: str = ""  # empty unless srun started this process
    step_node_count: int = 0
    step_task_count: int = 0
    step_node_list: str = ""
    node_rank: int = 0


def read_allocation(env: Mapping[str, str]) -> Allocation:
    def read_integer(name: str, default: int = 0) -> int:
        value = env.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else default

    job_id = env["SLURM_JOB_ID"]
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        # One task has the ID of the array itself, and a command for that ID affects all tasks.
        job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    job_fields = (
        job_id,
        read_integer("RESTART_COUNT"),
        read_integer("JOB_NUM_NODES", 1),
        "SLURMD_NODENAME" in env,
    )
    step_id = get_srun_step_id(env)
    if not step_id or ("SLURM_PTY_PORT" in env and _has_terminal()):
        return Allocation(*job_fields)
    step_sizes = read_integer("STEP_NUM_NODES", 1), read_integer("STEP_NUM_TASKS", 1)
    return Allocation(
        *job_fields,
        step_id,
        *step_sizes,
        env.get("SLURM_STEP_NODELIST", ""),
        read_integer("NODEID"),
    )


def _has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0):
        return True
    return False


def _get_requested_node_count(spec: JobSpec) -> int | None:
    return spec.nodes if "nodes" in spec.model_fields_set else 1 if spec.standalone else None


def get_srun_node_count(spec: JobSpec, allocation: Allocation) -> int:
    """Return the node count for srun, or 0 if this process runs the supervisor itself."""
    if allocation.step_id or "node_rank" in spec.model_fields_set:
        return 0
    node_count = _get_requested_node_count(spec) or allocation.node_count
    if node_count > allocation.node_count:
        raise LaunchpadError(
            f"{node_count} nodes were requested, but Slurm job {allocation.job_id} "
            f"has {allocation.node_count}",
            fix="allocate more nodes, or omit --nodes to use the entire allocation",
        )
    return node_count if node_count > 1 or not allocation.is_on_compute_node else 0


def apply_step_placement(spec: JobSpec, allocation: Allocation) -> JobSpec:
    """Set the node count, node rank and rendezvous address of `spec` from the srun step."""
    requested_count, explicit_fields = _get_requested_node_count(spec), spec.model_fields_set
    if not allocation.step_id or requested_count == 1:
        return spec
    if requested_count and requested_count != allocation.step_node_count:
        if explicit_fields & {"node_rank", "rdzv_endpoint"}:  # the script runs one srun per node
            return spec
        raise LaunchpadError(
            f"{requested_count} nodes were requested, but "
            f"srun started launchpad on {allocation.step_node_count}",
            fix="omit srun or --nodes, or give both the same node count",
        )
    has_explicit_port = explicit_fields & {"master_port", "rdzv_endpoint"}
    if allocation.step_task_count > allocation.step_node_count and not (
        allocation.step_node_count == 1 and has_explicit_port
    ):
        raise LaunchpadError(
            f"srun started {allocation.step_task_count} tasks on "
            f"{pluralize(allocation.step_node_count, 'node')}, "
            "and each would start all of its node's ranks",
            fix="omit srun, or give it --ntasks-per-node=1; for separate runs, --standalone",
        )
    if allocation.step_node_count == 1:
        return spec
    changes: dict[str, object] = {
        "nodes": allocation.step_node_count,
        "node_rank": allocation.node_rank,
    }
    if not explicit_fields & {"master_addr", "rdzv_endpoint"}:
        changes["master_addr"] = get_first_host(allocation.step_node_list)
    if not has_explicit_port:
        step_key = f"{allocation.job_id}.{allocation.step_id}.{allocation.restart_count}"
        changes["master_port"] = _FIRST_PORT + zlib.crc32(step_key.encode()) % _PORT_COUNT
    return spec.model_copy(update=changes)


def get_first_host(node_list: str) -> str:
    """Return the first host of a node list such as `gpu[08-11,14],cpu3`, without scontrol."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def get_launchpad_command() -> list[str]:
    """Use an absolute path, because the job's setup lines may activate another environment."""
    program = Path(sys.executable).with_name("launchpad")
    for path in (program, Path(sys.argv[0]).absolute()):
        if path.name == "launchpad" and path.is_file():
            return [str(path)]
    return [sys.executable, "-m", "launchpad"]


def add_rpc_secret(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with an RPC secret. srun exports it, so nodes need no shared home directory."""
    return {**env, SECRET_VARIABLE: env.get(SECRET_VARIABLE) or os.urandom(32).hex()}


def exec_srun_if_needed(spec: JobSpec, arguments: Sequence[str], env: Mapping[str, str]) -> None:
    """Replace this process with `srun launchpad run ARGUMENTS`, or return if no srun is needed."""
    allocation = read_allocation(env)
    if not (node_count := get_srun_node_count(spec, allocation)):
        return
    command = [
        *("srun", f"--nodes={node_count}", f"--ntasks={node_count}", *SRUN_ARGUMENTS),
        *("--overlap", "--cpu-bind=none", "--disable-status"),  # the last option forwards Ctrl-C
        *(*get_launchpad_command(), "run", *arguments),
    ]
    srun_env = {
        name: value for name, value in env.items() if not _PER_TASK_VARIABLE.fullmatch(name)
    }
    print(
        f"launchpad: starting on {node_count} of job {allocation.job_id}'s nodes, with srun",
        file=sys.stderr,
    )
    try:
        os.execvpe("srun", command, add_rpc_secret(srun_env))
    except OSError as error:
        raise LaunchpadError(
            f"cannot run srun: {error.strerror}",
            fix="put Slurm's commands on PATH, or stay on this node with --nodes 1",
        ) from None
