"""Tracks which save each attempt resumed from, and therefore whose work it continues."""

from typing import Any

from launchpad.record.run_directory import Event

# A time in an attempt: `attempt`, `time`, and `save_s`, the total save duration until then.
SavePoint = dict[str, Any]


class Lineage:
    """Adds `origin`, `saves`, `save_s` and `saved_until` to attempts as events are applied."""

    def __init__(self) -> None:
        self._by_path_and_step: dict[tuple[str, int | None], SavePoint | None] = {}
        self._by_step: dict[int | None, SavePoint] = {}

    def record_save(self, attempt: dict[str, Any], event: Event) -> None:
        step, seconds, last = event.get("step"), event.get("seconds") or 0, attempt["checkpoint"]
        if last and step is not None and last["step"] == step:  # another file of the same save
            point = attempt["saved_until"]
        else:
            point = _make_point(attempt, event["time"] - seconds)
            attempt["saves"] += 1
        attempt["save_s"] = point["save_s"] + seconds
        attempt["saved_until"] = self._by_path_and_step[event["path"], step] = self._by_step[
            step
        ] = point

    def record_origin(self, attempts: list[dict[str, Any]]) -> None:
        """Set the last attempt's `origin`, which is None for a checkpoint that predates the run."""
        attempt = attempts[-1]
        path, step = key = attempt["resumed_from"], attempt["resumed_step"]
        if path is not None and key not in self._by_path_and_step:
            renamed = None if step is None else self._by_step.get(step)
            self._by_path_and_step[key] = renamed or _infer_unrecorded_point(attempts[:-1], step)
        attempt["origin"] = self._by_path_and_step.get(key)


def _make_point(attempt: dict[str, Any], time: float) -> SavePoint:
    return {"attempt": attempt["number"], "time": time, "save_s": attempt["save_s"]}


def _infer_unrecorded_point(
    earlier_attempts: list[dict[str, Any]], step: int | None
) -> SavePoint | None:
    """Assume that a save missing from the record was the last action of its attempt."""
    last = next((attempt for attempt in reversed(earlier_attempts) if attempt["first_step"]), None)
    if last is None:
        return None
    known_step = last["checkpoint"]["step"] if last["checkpoint"] else last["resumed_step"]
    if step is not None and known_step is not None and step < known_step:
        return None
    return _make_point(last, last["ended"] or last["seen"])
