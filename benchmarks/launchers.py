"""The launchers under comparison, their best settings, and a parser of the ranks they blame."""

import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.version import Version

BIN = Path(sys.executable).parent
TIMEOUT_S = 10

_DISTRIBUTIONS = {
    "launchpad": "torch-launchpad",
    "torchrun": "torch",
    "ft_launcher": "nvidia-resiliency-ext",
}
# Without the first, a restart can read the previous attempt's keys in the store, and fail.
_PEERS_ENV = ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "OMP_NUM_THREADS=1")
_MAX_RESTARTS = 100  # the peers count all of a run's restarts against this
_MONITOR_INTERVAL_S = 0.02
# A launcher's own lines that name a failed rank. The ranks' tracebacks are not the launcher's.
_BLAME_PATTERN = re.compile(
    r"^Where: +ranks? (?P<launchpad>\d[\d, -]*)"
    r"|failed \(exitcode: \S+\) local_rank: (?P<elastic>\d+)"
    r"|(?::|workload:)(?P<monitor>\d+)[](].*Section 'step' has been open",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Launcher:
    """A tuned launcher has a timeout of TIMEOUT_S, and a tuned peer may modify the script."""

    program: str
    is_tuned: bool = False

    @property
    def name(self) -> str:
        return f"{self.program}-tuned" if self.is_tuned else self.program

    @property
    def is_peer(self) -> bool:
        return self.program != "launchpad"

    def build_command(self, rank_count: int, job: list[str], path: Path | None = None) -> list[str]:
        path = path or BIN / self.program
        base_command = [str(path), *["run"] * (not self.is_peer), f"--nproc-per-node={rank_count}"]
        if not self.is_peer:
            return [*base_command, *[f"--idle-timeout={TIMEOUT_S}"] * self.is_tuned, *job]
        base_command += [
            f"--max-restarts={_MAX_RESTARTS}",
            f"--monitor-interval={_MONITOR_INTERVAL_S}",
        ]
        options, job_options = (
            self._get_torchrun_options()
            if self.program == "torchrun"
            else self._get_ft_options(path)
        )
        return ["env", *_PEERS_ENV, *base_command, *options, *job, *job_options]

    def get_version(self, path: Path | None = None) -> str:
        return _read_version(path or BIN / self.program, _DISTRIBUTIONS[self.program])

    def _get_torchrun_options(self) -> tuple[list[str], list[str]]:
        """Its timers are not used: when one expires, torchrun kills itself too."""
        if not self.is_tuned:
            return ["--standalone"], []
        fork = ["--run-path", "--start-method=fork"]  # ranks inherit torchrun's own imports
        return ["--standalone", *fork], ["--atomic", f"--group-timeout={TIMEOUT_S}"]

    def _get_ft_options(self, path: Path) -> tuple[list[str], list[str]]:
        """No forking: when a forked rank dies, 0.4 fails, and 0.6 kills itself."""
        is_recent = Version(self.get_version(path)) >= Version("0.6")
        options = [f"--rdzv-endpoint=127.0.0.1:{find_free_port()}", "--local-addr=127.0.0.1"]
        options += ["--ft-gpu-memory-reclaim-timeout=0"] * is_recent
        if not self.is_tuned:
            return options, []
        options += [f"--ft-rank-section-timeouts=step:{TIMEOUT_S}", "--workers-stop-timeout=1"]
        options += ["--ft-workload-check-interval=0.1"]
        options += ["--ft-install-exception-hook=true"] * is_recent
        return options, ["--atomic", "--heartbeats"]


LAUNCHERS = {
    launcher.name: launcher
    for is_tuned in (False, True)
    for launcher in (Launcher(program, is_tuned) for program in _DISTRIBUTIONS)
}


@cache
def _read_version(program: Path, distribution: str) -> str:
    code = f"import importlib.metadata as m; print(m.version({distribution!r}))"
    return subprocess.check_output([program.with_name("python"), "-c", code], text=True).strip()


def parse_blamed_ranks(output: str) -> list[int]:
    """Return the ranks in the launcher's first line that reports a failed rank."""
    match = _BLAME_PATTERN.search(output)
    spans = re.findall(r"(\d+)(?:-(\d+))?", match[match.lastgroup or 0]) if match else []
    return [rank for low, high in spans for rank in range(int(low), int(high or low) + 1)]


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
