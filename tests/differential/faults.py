"""The faults of a combination, drawn from the tracepoints that its reference run reached."""

from dataclasses import dataclass, replace

IN_SAVE_LOCATIONS = {"in_save", "in_copy", "in_best_save", "in_final_save"}
_AFTER_SAVE_LOCATIONS = {"after_save", "after_rotation", "after_best_save", "after_final_save"}
_PHASE_WEIGHTS = {
    "before_first_save": 2,
    "between_saves": 5,
    "inside_save": 4,
    "after_save": 4,
    "final_evaluation": 2,
}
_KIND_WEIGHTS = {"kill": 4, "exception": 4, "exit": 1}
_PERSISTENCE_WEIGHTS = {"transient": 14, "persistent": 5, "every_epoch": 1}
_SECOND_FAULT_PROBABILITY = 0.25
_STANDBY_PROBABILITY = 0.3


@dataclass(frozen=True)
class Fault:
    kind: str  # kill, exception or exit
    location: str  # the first argument of trace()
    step: int
    rank: int = 0
    persistence: str = "transient"  # fires once, at each visit, or at each visit at any step
    first_attempt: int = 0
    waits_for_standby: bool = False

    def matches(self, point):
        return (
            (self.location, self.rank) == (point.location, point.rank)
            and (self.step == point.step or self.persistence == "every_epoch")
            and point.attempt >= self.first_attempt
        )

    def __str__(self):
        return (
            f"{self.persistence} {self.kind} on rank {self.rank} at {self.location}, "
            f"step {self.step}"
            + (f", from attempt {self.first_attempt}" if self.first_attempt else "")
            + (", once the standby is ready" if self.waits_for_standby else "")
        )


def draw_faults(rng, habits, points):
    """Draw one fault, or one and a second during the restart. `points` are rank 0's."""
    first_fault = _draw_fault(rng, habits, points)
    if first_fault.location == "step" and rng.random() < _STANDBY_PROBABILITY:
        first_fault = replace(first_fault, waits_for_standby=True)
    if rng.random() >= _SECOND_FAULT_PROBABILITY:
        return (first_fault,)
    if rng.random() < 0.5:
        location = rng.choice(["startup", "after_load", "training"])
        second_fault = Fault(_choose(rng, _KIND_WEIGHTS), location, 0)
    else:
        # Start one epoch before the first fault, so that either side of it can be drawn.
        first_step = first_fault.step - int(habits["steps_per_epoch"])
        second_fault = _draw_fault(rng, habits, [p for p in points if p.step >= first_step])
    return replace(first_fault, persistence="transient"), replace(second_fault, first_attempt=1)


def _draw_fault(rng, habits, points):
    steps_per_epoch = int(habits["steps_per_epoch"])
    candidates, has_saved = {}, False
    for point in points:
        has_saved = has_saved or point.location == "after_save"
        if phase := _get_phase(point, has_saved, steps_per_epoch):
            candidates.setdefault(phase, []).append(point)
    phase = _choose(rng, {phase: _PHASE_WEIGHTS[phase] for phase in candidates})
    point = rng.choice(candidates[phase])
    persistence = _choose(rng, _PERSISTENCE_WEIGHTS)
    if persistence == "every_epoch" and phase != "after_save":
        persistence = "persistent"
    # Elsewhere rank 0 could be writing, and the files at the time of the fault would be undefined.
    is_collective = point.location in ("step", "evaluation")
    rank = rng.randrange(int(habits["rank_count"])) if is_collective else 0
    return Fault(_choose(rng, _KIND_WEIGHTS), point.location, point.step, rank, persistence)


def _get_phase(point, has_saved, steps_per_epoch):
    if point.location == "step" and point.step % steps_per_epoch:
        return "between_saves" if has_saved else "before_first_save"
    if point.location in IN_SAVE_LOCATIONS:
        return "inside_save"
    if point.location in _AFTER_SAVE_LOCATIONS:
        return "after_save"
    return "final_evaluation" if point.location == "evaluation" else None


def _choose(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]
