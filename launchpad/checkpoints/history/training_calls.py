"""Matches each `fit` or `train` call of a restarted script with the earlier call it repeats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from launchpad.serialization import Key, decode_record


@dataclass
class TrainingCall:
    framework: Annotated[str, Key("framework")]
    output_directory: Annotated[str, Key("folder")]
    call_site: Annotated[list[str], Key("site")]
    loop_digest: Annotated[int, Key("loops")]  # of the enclosing loops' variables
    ordinal: Annotated[int, Key("ordinal")]
    is_search_trial: Annotated[bool, Key("searching")]  # made by a hyperparameter search
    finished_at_step: Annotated[int | None, Key("finished_at_step")] = None

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> TrainingCall:
        return decode_record(cls, fields)


class AmbiguousCallError(Exception):
    """A call cannot be matched safely. The message is a clause that gives the reason."""


class TrainingCallRegistry:
    def __init__(self) -> None:
        self.calls_by_id: dict[int, TrainingCall] = {}

    def apply_entry(self, entry: dict[str, Any]) -> None:
        if entry["what"] == "call":
            earlier = self.calls_by_id.get(entry["id"])
            call = self.calls_by_id[entry["id"]] = TrainingCall.from_fields(entry)
            call.finished_at_step = earlier.finished_at_step if earlier else None
        else:
            self.calls_by_id[entry["id"]].finished_at_step = entry["step"]

    def find_repeated_call(
        self, new_call: TrainingCall, claimed_ids: set[int], has_checkpoint: Callable[[int], bool]
    ) -> int | None:
        """Return the ID of the call that `new_call` repeats, or None. Raises AmbiguousCallError."""
        unclaimed = {
            call_id: call
            for call_id, call in self.calls_by_id.items()
            if call_id not in claimed_ids
        }
        similar = {
            call_id: call
            for call_id, call in unclaimed.items()
            if (call.framework, call.loop_digest) == (new_call.framework, new_call.loop_digest)
        }
        exact_ids = [
            call_id
            for call_id, call in similar.items()
            if (call.call_site, call.output_directory)
            == (new_call.call_site, new_call.output_directory)
        ]
        if any(map(has_checkpoint, exact_ids)):
            if new_call.is_search_trial:
                raise AmbiguousCallError("a repeated search may give its trials different settings")
            if len(exact_ids) > 1:
                raise AmbiguousCallError(
                    f"{len(exact_ids)} calls came from that line and saved to the same directory"
                )
        if exact_ids:
            return exact_ids[0]
        for call_id, call in similar.items():
            if self._is_relocated_call(call, new_call):
                return call_id
        for call_id, call in unclaimed.items():
            is_same_site = call_id in similar and call.call_site == new_call.call_site
            if has_checkpoint(call_id) and (call.finished_at_step is None or is_same_site):
                raise AmbiguousCallError(
                    f"the call that saved to {call.output_directory} was expected before it"
                )
        return None

    def _is_relocated_call(self, old_call: TrainingCall, new_call: TrainingCall) -> bool:
        """The output directory has a timestamp in its name, or the script was edited."""
        if old_call.ordinal != new_call.ordinal or new_call.is_search_trial:
            return False
        other_calls = [call for call in self.calls_by_id.values() if call is not old_call]
        if old_call.call_site == new_call.call_site:
            has_duplicate = any(
                (call.call_site, call.loop_digest) == (new_call.call_site, new_call.loop_digest)
                for call in other_calls
            )
            return old_call.finished_at_step is None and not has_duplicate
        is_site_known = any(call.call_site == new_call.call_site for call in other_calls)
        return (
            old_call.output_directory == new_call.output_directory
            and old_call.finished_at_step is None
            and not is_site_known
        )
