"""Seeded combinations of habits and faults. The ID of a combination is SEED-SCRIPT-INDEX."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import harness
from differential.execution import Execution
from differential.faults import IN_SAVE_LOCATIONS, Fault, draw_faults
from differential.habits import draw_habits, format_habits, get_resume_arguments
from differential.oracle import Verdict, Violation, evaluate_run

COMBINATIONS_PER_SCRIPT = 4
_NO_FAULT_PROBABILITY = 0.4  # of a script's first combination


@dataclass
class Combination:
    id: str
    habits: dict[str, str]
    faults: tuple[Fault, ...]
    verdict: Verdict
    directory: Path
    has_waited_for_standby: bool = False

    def __str__(self):
        return "\n".join(
            [
                f"{self.id}: {self.verdict.outcome}, in {self.directory}",
                f"  habits: {', '.join(format_habits(self.habits))}",
                *(f"  fault: {fault}" for fault in self.faults),
                *(f"  [{rule}] {message}" for rule, message in self.verdict.violations),
            ]
        )


class ScriptRunner:
    """Runs the combinations of one script, which share its reference run."""

    def __init__(self, script_id, habits, directory, launchpad_command=harness.LAUNCHPAD):
        self.script_id, self.habits, self.launchpad_command = script_id, habits, launchpad_command
        self.directory = directory.resolve() / script_id
        self.reference = self._create_execution("reference").run_torchrun()

    @classmethod
    def from_seed(cls, script_id, directory, overrides=None, **options):
        habits = draw_habits(random.Random(script_id), overrides or {})
        return cls(script_id, habits, directory, **options)

    def draw_faults(self, index):
        """Return the faults of combination `index`, which differ from those of lower indices."""
        rng = random.Random(f"{self.script_id} faults")
        plans = [()] if rng.random() < _NO_FAULT_PROBABILITY else []
        while len(plans) <= index:
            if (faults := draw_faults(rng, self.habits, self.reference.get_points())) not in plans:
                plans.append(faults)
        return plans[index]

    def run_combination(self, index, faults=None):
        combination_id = f"{self.script_id}-{index}"
        if self.reference.exit_code != 0:
            violation = Violation(
                "reference", f"torchrun's exit code is {self.reference.exit_code}"
            )
            verdict = Verdict("invalid-script", [violation])
            return Combination(combination_id, self.habits, (), verdict, self.directory)
        faults = self.draw_faults(index) if faults is None else faults
        execution = self._create_execution(str(index))
        result = execution.run_launchpad(faults, self.launchpad_command)
        verdict = evaluate_run(
            self.habits, self.reference, result, lambda: self._run_manual_resume(index, result)
        )
        return Combination(
            combination_id,
            self.habits,
            faults,
            verdict,
            execution.directory,
            result.has_waited_for_standby,
        )

    def _create_execution(self, name):
        shutil.rmtree(self.directory / name, ignore_errors=True)
        return Execution(self.directory / name, self.habits, self.directory / "pretrained.pth")

    def _run_manual_resume(self, index, result):
        """Replay the faults of `result` under torchrun, and resume as a user would after each."""
        execution = self._create_execution(f"{index}-manual")
        arguments = None
        for point in result.fault_points:
            manual_result = execution.run_torchrun([_get_replay_fault(result, point)], arguments)
            if saves := manual_result.get_points("after_save"):
                [startup] = manual_result.get_points("startup", saves[-1].attempt)
                arguments = get_resume_arguments(
                    self.habits, saves[-1].details["path"], startup.details["output_directory"]
                )
        return execution.run_torchrun((), arguments)


def _get_replay_fault(result, fault_point):
    """Move a fault inside a save to the preceding tracepoint, as torchrun would lose the file."""
    point = fault_point
    if point.location in IN_SAVE_LOCATIONS:
        points = result.get_points(attempt=point.attempt)
        point = points[points.index(point) - 1]
    return Fault(fault_point.fault.kind, point.location, point.step, point.rank)
