"""The faults, and the seeded order in which every launcher gets them. Pure."""

import random
from collections.abc import Collection
from dataclasses import dataclass

from launchers import TIMEOUT_S, Launcher
from running_job import SAVE_EVERY

RANK_COUNT = 4
CRASHES = {
    "kill": "SIGKILL",
    "segfault": "Segfault",
    "exception": "Exception",
    "save-kill": "SIGKILL inside a save",
    "oom": "Out of host memory",
    "early-kill": "SIGKILL just after a start",
}
HANGS = {
    "mismatch": "Collective mismatch",
    "frozen": "Frozen rank (SIGSTOP)",
    "stuck": "Rank asleep in a step",
}
PAUSE_S = {"evaluation": 1.5 * TIMEOUT_S, "slow-save": 1.5 * TIMEOUT_S, "idle-wait": 150}
PAUSES = {
    "evaluation": f"Evaluation of {PAUSE_S['evaluation']:.0f} s",
    "slow-save": f"Save of {PAUSE_S['slow-save']:.0f} s",
    "idle-wait": f"Idle wait of {PAUSE_S['idle-wait']:.0f} s",
}
TITLES = CRASHES | HANGS | PAUSES


@dataclass(frozen=True)
class Fault:
    kind: str
    seed: int
    rank: int
    offset: int  # steps since the last save


@dataclass(frozen=True)
class Run:
    """One launch, and the faults that are injected into it in sequence."""

    launcher: Launcher
    faults: tuple[Fault, ...]
    is_idle_wait: bool = False  # long and idle, so such runs may execute concurrently


def generate_faults(seed: int) -> list[Fault]:
    rng = random.Random(seed)
    kinds = rng.sample(list(TITLES), len(TITLES))
    # early-kill must come first, and save-kill last, because it can lose the job.
    kinds.sort(key=lambda kind: (kind == "save-kill") - (kind == "early-kill"))
    return [
        Fault(kind, seed, 0, 0)
        if kind == "save-kill" or kind in PAUSES
        else Fault(kind, seed, rng.randrange(RANK_COUNT), rng.randrange(1, SAVE_EVERY))
        for kind in kinds
    ]


def plan_runs(launchers: list[Launcher], kinds: Collection[str], seeds: list[int]) -> list[Run]:
    """Alternate the launchers. Pauses and long waits run once, each in a separate launch."""
    runs = []
    for seed in seeds:
        faults = [fault for fault in generate_faults(seed) if fault.kind in kinds]
        for launcher in launchers:
            long_faults = [fault for fault in faults if _is_long_wait(launcher, fault.kind)]
            if short_faults := tuple(fault for fault in faults if fault not in long_faults):
                runs.append(Run(launcher, short_faults))
            if seed == seeds[0]:
                runs += [
                    Run(launcher, (fault,), is_idle_wait=launcher.is_peer) for fault in long_faults
                ]
    return runs


def _is_long_wait(launcher: Launcher, kind: str) -> bool:
    undetected_kinds = HANGS if launcher.is_peer else ("stuck",)
    return kind in PAUSES or (kind in undetected_kinds and not launcher.is_tuned)
