"""Decides whether a checkpoint is progress: saved by training, and later than all earlier ones."""

from launchpad.checkpoints.history.save_group import Checkpoint, SaveGroup, compare_positions
from launchpad.checkpoints.history.save_history import SaveHistory


def is_from_training(checkpoint: Checkpoint) -> bool:
    """False for a save made while an exception was handled, or after a rank had failed."""
    return all(write.counts_as_progress for write in checkpoint.writes)


def is_progress(history: SaveHistory, checkpoint: Checkpoint, first_group_index: int) -> bool:
    """Compare `checkpoint` with the save groups before `first_group_index`."""
    if checkpoint.save_group.index < first_group_index or not is_from_training(checkpoint):
        return False
    earlier_groups = (
        earlier_group
        for earlier_group in reversed(history.save_groups[:first_group_index])
        if _is_comparable(earlier_group, checkpoint)
    )
    return all(_is_later(checkpoint.save_group, earlier_group) for earlier_group in earlier_groups)


def _is_comparable(earlier_group: SaveGroup, checkpoint: Checkpoint) -> bool:
    if (
        earlier_group.series != checkpoint.save_group.series
        or earlier_group.is_undone
        or earlier_group.is_startup
    ):
        return False
    return earlier_group.is_discovered or any(
        write.contents >= checkpoint.main_write.contents for write in earlier_group.writes
    )


def _is_later(save_group: SaveGroup, other: SaveGroup) -> bool:
    order = compare_positions(save_group.position, other.position)
    if not order and save_group.step is not None and other.step is not None:
        return save_group.step > other.step
    return order is None or order > 0
