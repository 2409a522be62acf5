"""Finds a job's processes by their environments, in whatever namespace they run."""

import contextlib
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class ProcessChain:
    rank: psutil.Process
    torchrun: psutil.Process
    supervisor: psutil.Process

    @property
    def is_alive(self):
        return all(map(is_alive, vars(self).values()))

    def find_standby(self):
        """Return the standby's torchrun process, if any."""
        with contextlib.suppress(psutil.Error):
            for child in self.supervisor.children():
                if child != self.torchrun and _is_torchrun(child):
                    return child
        return None


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_torchrun(process):
    return any(argument.endswith("torchrun.py") for argument in process.cmdline()[:3])


def find_ranks(workspace, attempt_id):
    """Return the attempt's rank processes, by rank."""
    ranks = {}
    for process in workspace.processes():
        with contextlib.suppress(psutil.Error, KeyError):
            env = process.environ()
            if attempt_id == "{TORCHELASTIC_RESTART_COUNT}:{MASTER_PORT}".format(**env):
                ranks[int(env["RANK"])] = process
    return ranks


def find_process_chains(workspace, attempt_id):
    """Return the chains whose rank, torchrun and supervisor are all alive, by rank."""
    chains = {}
    for rank_index, rank in find_ranks(workspace, attempt_id).items():
        with contextlib.suppress(psutil.Error, ValueError):
            torchrun, supervisor, *_ = rank.parents()
            chain = ProcessChain(rank, torchrun, supervisor)
            is_supervisor = supervisor in workspace.processes() and not _is_torchrun(supervisor)
            if _is_torchrun(torchrun) and is_supervisor and chain.is_alive:
                chains[rank_index] = chain
    return chains
