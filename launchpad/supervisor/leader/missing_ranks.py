"""Attributes a hang in `init_process_group` to the ranks that never joined a wrapped job.

launchpad does not know of a spawned rank until it starts the rendezvous with its peers.
"""

from dataclasses import replace

from launchpad.diagnosis.evidence import AttemptEvidence
from launchpad.units import format_ranks


def blame_missing_ranks(evidence: AttemptEvidence, world_size: int) -> AttemptEvidence:
    reason = evidence.termination_reason
    missing_ranks = sorted(
        set(range(world_size)) - {rank_exit.rank for rank_exit in evidence.ranks}
    )
    if not (missing_ranks and reason and "init_process_group" in reason.summary):
        return evidence
    summary = f"{reason.summary}; {format_ranks(missing_ranks)} never got there"
    reason = replace(reason, cause="rank-stalled", ranks=tuple(missing_ranks), summary=summary)
    return replace(evidence, termination_reason=reason)
