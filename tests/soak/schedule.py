"""Generates a random fault schedule from a seed."""

import random
import sys
from dataclasses import dataclass

ENVIRONMENTS = ("one-node", "two-supervisors", "slurm", "k8s")
SAVE_METHODS = (
    "path",
    "file-object",
    "separate-files",
    "per-rank",
    "numbered",
    "rotation",
    "distributed",
)
SAVE_INTERVAL = 2
BURST_STEPS = 20  # a fault at the moment `any` occurs during these steps or their saves

# `warming` and `ready` are standby states. `restart` is just after a rank has been killed.
_TRAINING_MOMENTS = ("step", "saving", "warming", "ready")
_IN_PROCESS_MOMENTS = ("importing", "loading", *_TRAINING_MOMENTS)
_EXTERNAL_MOMENTS = (*_IN_PROCESS_MOMENTS, "any")
_SUPERVISOR_MOMENTS = (*_EXTERNAL_MOMENTS, "restart")


@dataclass(frozen=True)
class FaultKind:
    weight: int
    moments: tuple[str, ...]
    environments: tuple[str, ...] = ENVIRONMENTS


FAULT_KINDS = {
    "kill": FaultKind(4, (*_EXTERNAL_MOMENTS, "exiting")),
    "kill-all": FaultKind(1, _EXTERNAL_MOMENTS),
    "segfault": FaultKind(2, (*_IN_PROCESS_MOMENTS, "exiting")),
    "raise": FaultKind(2, (*_IN_PROCESS_MOMENTS, "exiting")),
    "exit": FaultKind(1, (*_IN_PROCESS_MOMENTS, "exiting")),
    "hang": FaultKind(2, ("loading", *_TRAINING_MOMENTS)),
    "freeze": FaultKind(1, ("loading", *_TRAINING_MOMENTS, "any")),
    "kill-torchrun": FaultKind(2, _EXTERNAL_MOMENTS),
    "kill-supervisor": FaultKind(3, (*_SUPERVISOR_MOMENTS, "exiting")),
    "kill-standby-rank": FaultKind(1, ("warming", "ready", "restart")),
    "kill-standby-torchrun": FaultKind(1, ("warming", "ready", "restart")),
    "flood": FaultKind(1, ("step", "saving")),
    # The nodes of the Kubernetes cluster do not see mounts that are made after they started.
    "fill-run-directory": FaultKind(2, ("step",), ENVIRONMENTS[:3]),
    "fill-checkpoints": FaultKind(2, ("step",), ENVIRONMENTS[:3]),
    "preempt": FaultKind(5, _SUPERVISOR_MOMENTS, ("slurm",)),
    "requeue": FaultKind(4, _SUPERVISOR_MOMENTS, ("slurm",)),
    "evict": FaultKind(5, _SUPERVISOR_MOMENTS, ("k8s",)),
    "delete-pod": FaultKind(4, _SUPERVISOR_MOMENTS, ("k8s",)),
    "kill-node": FaultKind(4, _EXTERNAL_MOMENTS, ("slurm", "k8s")),
}
SUPERVISOR_FAULTS = ("kill-supervisor", "preempt", "requeue", "evict", "delete-pod", "kill-node")
NON_FATAL_FAULTS = (
    "flood",
    *(kind for kind in FAULT_KINDS if kind.startswith(("kill-standby", "fill"))),
)
_MAX_LOST_PODS = 3  # Kubernetes doubles its back-off after each one


@dataclass(frozen=True)
class Fault:
    kind: str
    moment: str
    rank: int
    step: int
    delay_s: float = 0.0

    def __str__(self):
        return f"{self.kind} of rank {self.rank} at {self.moment} (step {self.step})"


@dataclass(frozen=True)
class Schedule:
    environment: str
    save_method: str
    faults: tuple[Fault, ...]
    uses_one_disk: bool = False  # for both the run directory and the checkpoints
    replay: str = ""
    python: str = sys.executable  # the job's interpreter

    @property
    def steps(self):
        last = self.faults[-1]
        return last.step if last.moment == "exiting" else last.step + BURST_STEPS + SAVE_INTERVAL

    def __str__(self):
        disks = "one disk" if self.uses_one_disk else "two disks"
        head = f"{self.environment}, saving by {self.save_method}, on {disks}"
        replay = [f"replay: python benchmarks/soak.py {self.replay}"] if self.replay else []
        return "\n".join([head, *(f"  {n}. {f}" for n, f in enumerate(self.faults, 1)), *replay])


def generate_schedule(environment, seed, count, *, endurance=False, python=None):
    """With `endurance`, no fault terminates the run's first supervisor."""
    rng = random.Random(f"{environment} {seed}")
    # An old torch has no distributed checkpoints.
    save_methods = SAVE_METHODS[:-1] if python else SAVE_METHODS
    save_method, uses_one_disk = rng.choice(save_methods), rng.random() < 0.4 and not endurance
    faults, step = [], 0
    is_fresh = has_standby = True  # state of the attempt that receives the next fault
    while len(faults) < count:
        kinds = [name for name, kind in FAULT_KINDS.items() if environment in kind.environments]
        kind = rng.choices(kinds, [FAULT_KINDS[name].weight for name in kinds])[0]
        moment = rng.choice(FAULT_KINDS[kind].moments)
        is_early = moment in ("importing", "loading")
        lost = sum(fault.kind in SUPERVISOR_FAULTS for fault in faults)
        if (
            (is_early and not is_fresh)
            or (moment == "exiting" and len(faults) < count - 1)
            or (not has_standby and (moment in ("warming", "ready") or "standby" in kind))
            or (endurance and (is_early or kind in (*SUPERVISOR_FAULTS, "fill-checkpoints")))
            or (environment == "k8s" and kind in SUPERVISOR_FAULTS and lost >= _MAX_LOST_PODS)
        ):
            continue
        if not is_early:
            step += rng.randint(2 * SAVE_INTERVAL + 1, 8) if endurance else rng.randint(1, 5)
            step += -step % SAVE_INTERVAL if moment == "saving" else 0
        faults.append(Fault(kind, moment, rng.randrange(2), step, rng.uniform(0, 0.15)))
        step += BURST_STEPS if moment == "any" or kind.startswith("fill") else 0
        is_fresh = kind not in NON_FATAL_FAULTS or moment == "restart"
        has_standby = is_fresh or (has_standby and "standby" not in kind)
    replay = f"--on {environment} --seed {seed} --faults {count} --per-run {count}"
    replay += " --endurance" * endurance + f" --python {python}" * bool(python)
    return Schedule(
        environment, save_method, tuple(faults), uses_one_disk, replay, python or sys.executable
    )
