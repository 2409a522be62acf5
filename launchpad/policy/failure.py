"""The facts about one failed attempt that a restart decision uses."""

from dataclasses import dataclass
from typing import Annotated

from launchpad.diagnosis.catalogue import Catalogue
from launchpad.serialization import Key

HANG_CAUSES = frozenset(
    {"rank-stalled", "collective-mismatch", "collective-timeout", "comms-init-hang"}
)


@dataclass(frozen=True)
class Failure:
    cause: Annotated[str, Key("cause")]
    location: Annotated[str | None, Key("place")] = None
    ranks: Annotated[tuple[int, ...], Key("ranks")] = ()
    has_trained: Annotated[bool, Key("trained")] = False
    # The attempt saved a valid checkpoint, later than any previous one.
    has_progressed: Annotated[bool, Key("progressed")] = False
    # The cause is not confirmed.
    is_suspected: Annotated[bool, Key("guessed")] = False
    resumed_from: Annotated[str | None, Key("resumed_from")] = None
    exit_code: Annotated[int | None, Key("exit_code")] = None
    host: Annotated[str | None, Key("host")] = None
    # The file that was being loaded.
    failed_path: Annotated[str | None, Key("failed_path")] = None
    has_lost_nodes: Annotated[bool, Key("lost_nodes")] = False
    unkillable_ranks: Annotated[tuple[int, ...], Key("unkillable")] = ()
    # Why a wrapped command must not run again.
    rerun_blocker: Annotated[str | None, Key("rerun_objection")] = None
    # The reason to retry with other resume arguments.
    next_resume_method: Annotated[str | None, Key("next_resume_method")] = None

    @property
    def signature(self) -> str | None:
        """The key by which a later failure with the same cause counts as a repetition."""
        if self.location:
            return f"at {self.location}"
        return f"with exit code {self.exit_code}" if self.exit_code else None

    @property
    def is_suspected_hang(self) -> bool:
        return self.is_suspected and self.cause in HANG_CAUSES


def is_external(cause: str, catalogue: Catalogue) -> bool:
    """Return whether the cause is independent of the training code."""
    return cause in ("killed", "hangup") or catalogue[cause].restart in ("free", "other-node")
