"""Converts save groups to and from a compacted journal's JSON. The keys are a stored format."""

from typing import Any

from launchpad.checkpoints.history.save_group import FileWrite, SaveGroup


def encode_save_group(save_group: SaveGroup) -> dict[str, Any]:
    """Omits `expected_writes`: most groups share it, so the history stores only changes."""
    flags = {
        "startup": save_group.is_startup,
        "over": save_group.is_final,
        "found": save_group.is_discovered,
        "dropped": save_group.is_dropped,
        "undone": save_group.is_undone,
    }
    return {
        "number": save_group.index,
        "attempt": save_group.attempt,
        "trained": save_group.trained_count,
        "series": save_group.series,
        "position": save_group.position,
        "step": save_group.step,
        "left_by": sorted(save_group.advanced_ranks),
        "flags": [key for key, is_set in flags.items() if is_set],
        "parts": [_encode_write(write) for write in save_group.writes],
    }


def decode_save_group(fields: dict[str, Any]) -> SaveGroup:
    return SaveGroup(
        index=fields["number"],
        attempt=fields["attempt"],
        trained_count=fields["trained"],
        writes=[_decode_write(write) for write in fields["parts"]],
        series=fields["series"],
        position=tuple(fields["position"]),
        step=fields["step"],
        advanced_ranks=set(fields["left_by"]),
        is_startup="startup" in fields["flags"],
        is_final="over" in fields["flags"],
        is_discovered="found" in fields["flags"],
        is_dropped="dropped" in fields["flags"],
        is_undone="undone" in fields["flags"],
    )


def _encode_write(write: FileWrite) -> dict[str, Any]:
    optional = {
        "pid": write.pid,
        "call": write.call_id,
        "before": write.previous_state,
        "files": write.files,
        "ended_at": write.ended_at,
    }
    return {
        "rank": write.rank,
        "path": write.path,
        "form": write.form,
        "holds": sorted(write.contents),
        "position": write.position,
        "framework": write.framework,
        "counts": write.counts_as_progress,
        "at": write.started_at,
        "shape": write.shape_digest,
        "in_call": write.in_call,
        **{key: value for key, value in optional.items() if value is not None},
    }


def _decode_write(fields: dict[str, Any]) -> FileWrite:
    return FileWrite(
        rank=fields["rank"],
        path=fields["path"],
        form=fields["form"],
        contents=frozenset(fields["holds"]),
        position=tuple(fields["position"]),
        framework=fields["framework"],
        counts_as_progress=fields["counts"],
        started_at=fields["at"],
        shape_digest=fields["shape"],
        in_call=fields["in_call"],
        pid=fields.get("pid"),
        call_id=fields.get("call"),
        previous_state=fields.get("before"),
        files=fields.get("files"),
        ended_at=fields.get("ended_at"),
    )
