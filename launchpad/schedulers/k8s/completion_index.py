"""`CompletionIndex`: state on the volume that successive pods of one Job index share.

A pod has no permission to query the API about its predecessor, so each pod writes a claim and a
marker file. The claim also fences a predecessor that is still running.
"""

import fcntl
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from launchpad.errors import LaunchpadError
from launchpad.job_environment import RUN_VARIABLE, TerminationNotice
from launchpad.record.writer import write_private
from launchpad.serialization import decode_record, encode_record

Claim = dict[str, Any]
PodMarker = Literal["signalled", "out-of-memory", "killed", "left"]


class CompletionIndex:
    def __init__(self, env: Mapping[str, str]) -> None:
        try:
            self.run_path = Path(env[RUN_VARIABLE])
            self.index = int(env["JOB_COMPLETION_INDEX"])
            self.job_uid = env["LAUNCHPAD_POD_JOB_UID"]
            self._own_claim: Claim = {
                "job": self.job_uid,
                "pod": env["LAUNCHPAD_POD_NAME"],
                "node": env["LAUNCHPAD_POD_NODE"],
                "failures": int(env["LAUNCHPAD_POD_FAILURES"] or 0),
            }
        except (KeyError, ValueError) as error:
            raise LaunchpadError(
                f"this is not a pod of a Job that launchpad created ({error!r})",
                fix="use `launchpad submit --on k8s`, or what `launchpad render --on k8s` prints",
            ) from None
        self.state_directory = self.run_path / "pods"
        self._claim_file = self.state_directory / f"{self.index}.json"
        self._lock_fd: int | None = None

    def claim(self) -> bool:
        """Claim the index. Return whether the previous pod may still run, as after a partition."""
        previous_claim = self._read_claim()
        marker = (
            _read_text_or_empty(self.state_directory / f"{previous_claim['pod']}.note")
            if previous_claim
            else ""
        )
        notice = None
        if previous_claim and previous_claim["job"] == self.job_uid:
            is_alive = not self.try_lock()
            notice = infer_termination_notice(
                previous_claim,
                marker,
                not is_alive and self._own_claim["failures"] > previous_claim["failures"],
            )
        temporary_file = self._claim_file.with_suffix(f".{self._own_claim['pod']}")
        temporary_file.write_text(
            json.dumps(self._own_claim | {"predecessor": notice and encode_record(notice)})
        )
        temporary_file.replace(self._claim_file)
        return bool(previous_claim) and marker in ("", "signalled")

    def try_lock(self) -> bool:
        if self._lock_fd is None:
            self._lock_fd = os.open(
                self._claim_file.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600
            )
        try:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # some file systems have no locks
        return True

    def find_successor(self) -> Claim | None:
        """Return the claim of the pod that has replaced this one, if any."""
        claim = self._read_claim()
        return claim if claim and claim["pod"] != self._own_claim["pod"] else None

    def write_marker(self, marker: PodMarker) -> None:
        write_private(self.state_directory / f"{self._own_claim['pod']}.note", marker.encode())

    def read_predecessor_notice(self) -> TerminationNotice | None:
        notice_fields = (self._read_claim() or {}).get("predecessor")
        return decode_record(TerminationNotice, notice_fields) if notice_fields else None

    def _read_claim(self) -> Claim | None:
        with suppress(ValueError):
            return dict(json.loads(_read_text_or_empty(self._claim_file)))
        return None


def infer_termination_notice(
    previous_claim: Claim, marker: str, was_counted: bool
) -> TerminationNotice | None:
    """Infer why the previous pod ended.

    `was_counted` is whether the Job counted its failure, which it does only for a plain SIGKILL.
    """
    pod = f"pod {previous_claim['pod']} on {previous_claim['node']}"
    if marker == "left":
        return None
    if marker == "signalled":
        return TerminationNotice(
            "preempted", f"{pod} received SIGTERM, and was killed before it exited"
        )
    if marker == "out-of-memory":
        return TerminationNotice(
            "host-oom", f"{pod} reached its memory limit, and the kernel killed launchpad"
        )
    if marker == "killed":
        return TerminationNotice("killed", f"something in {pod} killed launchpad with SIGKILL")
    if was_counted:
        return TerminationNotice(
            "host-oom",
            f"{pod} was killed entirely (exit code 137) with no warning or eviction, which is what "
            "the kernel does at a container's memory limit (OOMKilled)",
        )
    return TerminationNotice("node-lost", f"{pod} became unreachable, and Kubernetes replaced it")


def _read_text_or_empty(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
