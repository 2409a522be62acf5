"""Determines whether srun started this process."""

from collections.abc import Mapping

# Batch scripts and interactive shells have reserved IDs. Slurm exports them as unsigned 32-bit
# values before 26.05, and as negative values (-5 and -6) from then on.
_MIN_RESERVED_STEP_ID = 0xFFFFFFF0


def get_srun_step_id(env: Mapping[str, str]) -> str:
    """Return SLURM_STEP_ID if it identifies an ordinary job step, else an empty string."""
    step_id = env.get("SLURM_STEP_ID", "")
    return step_id if step_id.isdecimal() and int(step_id) < _MIN_RESERVED_STEP_ID else ""
