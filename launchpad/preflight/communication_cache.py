"""Caches a passed communication test, and its workaround, until the test's conditions change."""

import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launchpad.preflight.all_reduce_runner import AllReduceResult, AllReduceTest
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.facts.system import CAP_SYS_NICE
from launchpad.preflight.job_requirements import JobRequirements
from launchpad.preflight.workarounds import Workaround, WorkaroundSearch

MAX_ENTRY_AGE_S = 30 * 86400
# Settings that select no transport, and often differ between jobs.
_IGNORED_SETTINGS = re.compile("DEBUG|^TORCH_|^GLOO_|_RAS_|COMM_ID|SOCKET_MAGIC")


def get_entry_path(host: HostFacts, job: JobRequirements, env: Mapping[str, str]) -> Path:
    """The name includes the boot ID, since a reboot can change BIOS, ACS and IOMMU settings."""
    system = host.system
    conditions = (
        [(gpu.uuid, gpu.pci_address, gpu.nvlink_peers, gpu.route) for gpu in job.gpus],
        host.driver and (host.driver.version, host.driver.cuda),
        host.python.torch,
        sorted(
            item for item in host.settings.values.items() if not _IGNORED_SETTINGS.search(item[0])
        ),
        [host.variables.get(name) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD")],
        (
            system.container,
            system.has_capability(CAP_SYS_NICE),
            system.shm and system.shm.total_bytes,
        ),
        (host.has_rdma, system.memlock_bytes[0]),
    )
    digest = hashlib.sha256(ascii(conditions).encode()).hexdigest()[:32]
    return _get_cache_directory(env) / f"{system.boot_id}.{digest}.json"


def load_entry(entry_path: Path, workarounds: Sequence[Workaround]) -> WorkaroundSearch | None:
    """Accept only one of `workarounds`, so that a corrupt entry cannot set other variables."""
    try:
        record = json.loads(entry_path.read_bytes())
        passing_test = AllReduceTest(
            AllReduceResult.PASSED, bytes_per_s=float(record["bytes_per_s"])
        )
        if not record["remedy"]:
            return WorkaroundSearch(passing_test, cached=True)
        workaround = workarounds[workarounds.index(Workaround(record["remedy"]))]
        return WorkaroundSearch(
            AllReduceTest(AllReduceResult(record["outcome"]), str(record["detail"])),
            workaround,
            passing_test,
            cached=True,
        )
    except OSError, ValueError, KeyError, TypeError:
        return None


def store_entry(entry_path: Path, search: WorkaroundSearch) -> None:
    """Store a pass; otherwise remove the entry. Ignore write errors, which only cost time."""
    workaround = search.workaround
    final_test = (
        None if workaround and workaround.manual_reason else search.passing_test or search.baseline
    )
    with suppress(OSError):
        entry_path.unlink(missing_ok=True)
        if not final_test or final_test.outcome is not AllReduceResult.PASSED:
            return
        record = {
            "outcome": search.baseline.outcome.value,
            "detail": search.baseline.detail,
            "remedy": workaround and workaround.settings,
            "bytes_per_s": final_test.bytes_per_s,
        }
        entry_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            "w", dir=entry_path.parent, suffix=".json", delete=False
        ) as file:
            json.dump(record, file)
        os.replace(file.name, entry_path)
        for other_path in entry_path.parent.glob("*.json"):
            if other_path.stat().st_mtime < time.time() - MAX_ENTRY_AGE_S:
                other_path.unlink()


def remove_entries(boot_id: str, env: Mapping[str, str]) -> None:
    """Remove the entries of `boot_id` only, because other hosts may share the cache directory."""
    with suppress(OSError):
        for entry_path in _get_cache_directory(env).glob(f"{boot_id}.*.json"):
            entry_path.unlink(missing_ok=True)


def _get_cache_directory(env: Mapping[str, str]) -> Path:
    home = env.get("HOME") or os.path.expanduser("~")
    return Path(env.get("XDG_CACHE_HOME") or f"{home}/.cache", "launchpad", "comms")
