"""`SlurmClient`: queries and controls Slurm through its command-line programs."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated
lazy import socket

from launchpad.errors import LaunchpadError
from launchpad.serialization import Key
lazy from launchpad.probe.wire import get_peer_credentials

RELAY_VARIABLE = "LAUNCHPAD_SLURM_RELAY"
_TIMEOUT_S = 30
_TERMINAL_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
PURGED_STATE = "FORGOTTEN"  # not a Slurm state: the job ended and Slurm has purged it


class SlurmError(LaunchpadError):
    """A Slurm command failed. The state of the job is unknown."""


class SlurmNotFoundError(SlurmError):
    """The Slurm commands are not installed on this machine."""


@dataclass(frozen=True)
class JobInfo:
    """The fields of `scontrol show job` that launchpad uses."""

    state: Annotated[str, Key("state")]
    reason: Annotated[str | None, Key("reason")] = None
    restart_count: Annotated[int, Key("restarts")] = 0
    is_batch: Annotated[bool, Key("is_batch")] = True
    may_requeue: Annotated[bool, Key("may_requeue")] = False
    # Seconds since the epoch. For a pending job, this is an estimate.
    start_time: Annotated[int | None, Key("started")] = None
    end_time: Annotated[int | None, Key("ends")] = None
    was_preempted: Annotated[bool, Key("was_preempted")] = False
    partition: Annotated[str, Key("partition")] = ""
    node_list: Annotated[str, Key("hosts")] = ""
    excluded_node_list: Annotated[str, Key("excluded")] = ""
    exit_code: Annotated[str, Key("exit_code")] = ""

    @property
    def has_ended(self) -> bool:
        return self.state in _TERMINAL_STATES or self.state == PURGED_STATE


@dataclass(frozen=True)
class SlurmNode:
    """One row of `sinfo --Node`."""

    name: str  # NodeName in slurm.conf
    hostname: str
    address: str
    partition: str
    is_default_partition: bool
    state: str = "idle"

    @property
    def is_down(self) -> bool:
        return self.state.startswith(("down", "fail")) or self.state.endswith("*")


def parse_job_info(text: str) -> JobInfo:
    """Parse the output of `scontrol show job`.

    User-supplied text is on the first line or after all the fields that are used, so the first line
    is skipped and the first occurrence of a key takes precedence.
    """
    fields: dict[str, str] = {}
    for key, value in re.findall(r"(?<!\S)([\w/:]+)=(\S*)", text.partition("\n")[2]):
        fields.setdefault(key, "" if value in ("None", "(null)", "Unknown", "N/A") else value)
    if not fields.get("JobState"):
        raise SlurmError(f"cannot parse the output of scontrol: {text[:200]!r}", fix="try again")

    def parse_integer(key: str) -> int | None:
        return int(fields[key]) if fields.get(key, "").isdecimal() else None

    return JobInfo(
        state=fields["JobState"],
        reason=fields.get("Reason") or None,
        restart_count=parse_integer("Restarts") or 0,
        is_batch=bool(parse_integer("BatchFlag")),
        may_requeue=bool(parse_integer("Requeue") and parse_integer("BatchFlag")),
        start_time=parse_integer("StartTime"),
        end_time=None if fields.get("TimeLimit") == "UNLIMITED" else parse_integer("EndTime"),
        was_preempted=bool(fields.get("PreemptTime")),
        partition=fields.get("Partition", ""),
        node_list=fields.get("NodeList", ""),
        excluded_node_list=fields.get("ExcNodeList", ""),
        exit_code=fields.get("ExitCode", ""),
    )


def run_slurm_command(
    command: Sequence[str], env: Mapping[str, str], timeout_s: float = _TIMEOUT_S
) -> str:
    program = command[0]
    # When a job ends, Slurm signals all of its processes. Block the signals in the child, which may
    # be querying why the job is ending.
    mask = signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
    )
    try:
        try:
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    except OSError as error:
        raise (SlurmNotFoundError if isinstance(error, FileNotFoundError) else SlurmError)(
            f"cannot run {program}: {error.strerror}",
            fix="use the cluster's login node, with Slurm's commands on PATH (module load slurm?)",
        ) from None
    with process:
        try:
            output, errors = process.communicate(timeout=timeout_s)
        except BaseException as error:
            process.kill()
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            raise SlurmError(
                f"{program} timed out after {timeout_s:g} s", fix="see `scontrol ping`"
            ) from None
    if process.returncode:
        message = "; ".join(os.fsdecode(errors or output).strip().splitlines()[-5:])
        raise SlurmError(
            message or f"{program} exited with {process.returncode}", fix="see `sinfo`"
        )
    return os.fsdecode(output)


class SlurmClient:
    def __init__(self, env: Mapping[str, str], cluster: str | None = None) -> None:
        # These variables change the commands' output format, or the jobs that they select.
        ignored_prefixes = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SACCT_")
        self._env = {
            name: value for name, value in env.items() if not name.startswith(ignored_prefixes)
        }
        self._env["SLURM_TIME_FORMAT"] = "%s"
        self._cluster_arguments = [f"--clusters={cluster}"] if cluster else []

    def run_command(self, program: str, *arguments: str, timeout_s: float = _TIMEOUT_S) -> str:
        command = [program, *self._cluster_arguments, *arguments]
        address = self._env.get(RELAY_VARIABLE)
        if address and (output := _call_relay(address, command, timeout_s)) is not None:
            return output
        return run_slurm_command(command, self._env, timeout_s)

    def get_job_info(self, job_id: str, timeout_s: float = _TIMEOUT_S) -> JobInfo:
        try:
            return parse_job_info(
                self.run_command("scontrol", "-a", "show", "job", job_id, timeout_s=timeout_s)
            )
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
        return JobInfo(PURGED_STATE)

    def get_purged_job_info(self, job_id: str) -> JobInfo:
        """Read the final state from the accounting database or the completion log, if any."""
        for source in ("--allocations", "--completion"):
            try:
                table = self.run_command(
                    "sacct", source, "-nP", f"--jobs={job_id}", "--format=State"
                )
            except SlurmError:
                continue
            states = [line.split()[0] for line in table.splitlines() if line.strip()]
            if states and states[-1] in _TERMINAL_STATES:
                return JobInfo(states[-1])
        return JobInfo(PURGED_STATE)

    def get_batch_script(self, job_id: str) -> str:
        return self.run_command("scontrol", "write", "batch_script", job_id, "-")

    def list_nodes(self) -> list[SlurmNode]:
        """Return one entry per node and partition."""
        rows = (
            line.split("|")
            for line in self.run_command("sinfo", "-ahNo", "%N|%n|%o|%P|%T").splitlines()
        )
        return [
            SlurmNode(
                row[0], row[1], row[2], row[3].removesuffix("*"), row[3].endswith("*"), row[4]
            )
            for row in rows
            if len(row) == 5
        ]

    def expand_node_list(self, node_list: str) -> list[str]:
        return (
            self.run_command("scontrol", "show", "hostnames", node_list).split()
            if node_list
            else []
        )


def _call_relay(address: str, command: Sequence[str], timeout_s: float) -> str | None:
    """Run `command` through the relay. Return None if the relay is not on this host."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        try:
            connection.connect(f"\0{address}")
            # The address is not secret, so on another host a different user may have bound it.
            if get_peer_credentials(connection)[1] != os.geteuid():
                return None
            connection.sendall(json.dumps(command).encode() + b"\n")
            with connection.makefile("rb") as stream:
                response = json.load(stream)
        except TimeoutError:
            response = {"error": f"{command[0]} timed out after {timeout_s:g} s"}
        except OSError, ValueError:
            return None
    if "error" in response:
        raise SlurmError(response["error"], fix="see `scontrol ping`")
    return str(response["output"])
