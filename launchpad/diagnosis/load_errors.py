"""Attributes a load error to the file that was being read, which may not be a checkpoint."""

import os
import re
from dataclasses import replace

from launchpad.diagnosis.catalogue import Catalogue
from launchpad.diagnosis.evidence import AttemptEvidence, ExceptionInfo
from launchpad.diagnosis.result import Diagnosis
from launchpad.probe.checkpointing import names

_TRAINING_STATE_NAME = re.compile(r"(?i)model|weights|optim|state|epoch|step|iter|best|^\d+\.")


def attribute_load_error(
    diagnosis: Diagnosis, exception: ExceptionInfo, evidence: AttemptEvidence, catalogue: Catalogue
) -> Diagnosis:
    """Set `failed_path`, and keep the cause `corrupt-checkpoint` only for a checkpoint."""
    path = exception.details.get("failed_path")
    if path:
        lines = (f"raised while loading {path}", *diagnosis.evidence)
        diagnosis = replace(diagnosis, failed_path=path, evidence=lines)
    if diagnosis.cause != "corrupt-checkpoint":
        return diagnosis
    cause = catalogue[
        "corrupt-checkpoint" if _is_checkpoint(path, exception, evidence) else "corrupt-file"
    ]
    return replace(
        diagnosis,
        cause=cause.id,
        summary=f"{cause.title}: {path}" if path else cause.title,
        explanation=cause.explanation,
        fix=cause.fix,
    )


def _is_checkpoint(path: str | None, exception: ExceptionInfo, evidence: AttemptEvidence) -> bool:
    if "in DataLoader worker process" in exception.message:
        return False
    if "/torch/distributed/checkpoint/" in exception.traceback:
        return True
    if path is None:
        return not evidence.has_trained  # a script resumes before its first step
    if evidence.resumed_from and names.is_within(
        names.get_path_pattern(path), names.get_path_pattern(evidence.resumed_from)
    ):
        return True
    if names.has_data_name(path):
        return False
    if names.has_checkpoint_name(path) or names.has_checkpoint_name(os.path.dirname(path)):
        return True
    return not evidence.has_trained and bool(_TRAINING_STATE_NAME.search(os.path.basename(path)))
