"""Lays out the heading and table of `top`. Only `Text` is used, so no name is parsed as markup."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from launchpad.record.goodput_formatting import format_count, format_span
from launchpad.text import strip_control_codes
from launchpad.units import format_ranks

TopStatus = dict[str, Any]
Group = dict[str, Any]

_STATE_STYLES = {"running": "green", "succeeded": "green", "failed": "red"}
_RANK_STATE_LABELS = {"runs": "running", "waits": "waiting"}  # `top --json` keeps the keys
_STALE_S = 10
_MAX_MESSAGE_LINES = 3
_MIN_LOCATION_WIDTH = 24
_GAP = "  "


def _make_text(text: object, style: str = "") -> Text:
    return Text(" ".join(strip_control_codes(str(text)).split()), style)


def _join_fields(*fields: Text | str | None) -> Text:
    return Text("   ").join(
        Text(field) if isinstance(field, str) else field for field in fields if field
    )


def render_heading(status: TopStatus, console: Console) -> list[Text]:
    preposition = "for" if status["state"] in ("queued", "running") else "after"
    state = f"{status['state']} {preposition} {format_span(status['seconds'])}"
    lines = [
        _join_fields(
            _make_text(f"run {status['id']}", "bold"),
            _make_text(state, _STATE_STYLES.get(status["state"], "yellow")),
            None if status["attempt"] is None else format_count(status["restarts"], "restart"),
        ),
        _make_text(status["command"] or "", "dim"),
        _join_fields(
            status["ranks"] and format_count(len(status["ranks"]), "rank"),
            _format_step_rate(status["steps_per_s"]),
            _format_checkpoint(status["checkpoint"]),
            None if status["goodput"] is None else f"goodput {status['goodput']:.0%}",
        ),
    ]
    for message, style in _iterate_messages(status):
        wrapped = _make_text(message, style).wrap(console, console.width)
        lines += wrapped[:_MAX_MESSAGE_LINES]
    return lines


def _format_step_rate(rate: float | None) -> str | None:
    if rate is None:
        return None
    return f"{1 / rate:.3g} s/step" if 0 < rate < 1 else f"{_format_rate(rate)} steps/s"


def _format_checkpoint(checkpoint: dict[str, Any] | None) -> str:
    if checkpoint is None:
        return "no checkpoint"
    step = "" if checkpoint["step"] is None else f" (step {checkpoint['step']})"
    return f"saved {format_span(max(checkpoint['age_s'], 0.1))} ago{step}"


def _iterate_messages(status: TopStatus) -> Iterator[tuple[str, str]]:
    if scheduler := status["scheduler"]:
        yield f"{scheduler['name']}: {scheduler['summary']}", ""
    if status["reason"]:
        yield f"why: {status['reason']}", ""
    if failure := status["last_failure"]:
        blamed = f" on {format_ranks(failure['ranks'], 3)}" if failure["ranks"] else ""
        yield f"last failure: {failure['cause']}{blamed}, {format_span(failure['age_s'])} ago", ""
    if (status["look_age_s"] or 0) > _STALE_S:
        yield f"the ranks were last sampled {format_span(status['look_age_s'])} ago", "yellow"
    if nodes := status["silent_nodes"]:
        yield f"no heartbeat from {format_ranks(nodes).replace('rank', 'node')}", "bold red"
    if status["is_paused"]:
        idle_duration = f" for {format_span(status['quiet_s'])}" if status["quiet_s"] else ""
        yield (
            f"no progress{idle_duration}: {status['who_waits']}",
            "red" if status["is_stalled"] else "yellow",
        )
    elif status["who_waits"]:
        yield status["who_waits"], "yellow"
    if status["state"] == "running" and not status["ranks"]:
        yield "no rank is running yet", "dim"


def _format_rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def _format_size(size_bytes: int | None) -> str:
    if not size_bytes:
        return "-"
    return f"{size_bytes / 2**30:.1f}G" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f}M"


def _format_gpu_load(group: Group) -> str:
    return "-" if group["gpu_percent"] is None else f"{group['gpu_percent']}%"


def _format_waiting_share(group: Group) -> str:
    return "-" if group["waiting_share"] is None else f"{group['waiting_share']:.0%}"


def _format_state(group: Group) -> str:
    state: str = group["state"]
    return _RANK_STATE_LABELS.get(state, state)


def _format_group_ranks(group: Group) -> str:
    """Return `3` or `0-2, 4`, or the rank count if the list is too long."""
    ranks = group["ranks"]
    spans = format_ranks(ranks, 3).partition(" ")[2]
    return spans if len(spans) <= 14 and "more" not in spans else f"{len(ranks)} ranks"


def _format_location(group: Group, width: int) -> str:
    """Fit the location into `width`; the file name and line number are dropped last."""
    function = "" if group["where"] in (None, "<module>") else group["where"]
    location, collective = group["place"] or "", group["waits_in"] or ""
    file_location = os.path.basename(location)
    choices = (
        (function, location, collective and f"in {collective}"),
        (function, location),
        (function, file_location),
    )
    for parts in choices:
        if cell_len(text := _make_text(" ".join(parts)).plain) <= width:
            return text or group["where"] or "-"
    available_width = width - cell_len(file_location) - 2
    return _make_text(
        f"{function[:available_width]}~ {file_location}"
        if available_width > 3
        else file_location or function
    ).plain


# Title, formatter and priority, in display order. A narrow screen drops the lowest priority first,
# and never 9.
_COLUMNS: tuple[tuple[str, Callable[[Group], str], int], ...] = (
    ("RANKS", _format_group_ranks, 9),
    ("STEPS", lambda group: str(group["steps"]), 2),
    ("STEP/S", lambda group: _format_rate(group["steps_per_s"]), 9),
    ("RAM", lambda group: _format_size(group["ram_bytes"]), 4),
    ("GPU", _format_gpu_load, 5),
    ("VRAM", lambda group: _format_size(group["gpu_bytes"]), 3),
    ("WAIT", _format_waiting_share, 1),
    ("STATE", _format_state, 9),
)


def render_table(
    groups: Sequence[Group], width: int, height: int, first_index: int
) -> tuple[list[Text], int]:
    """Return at most `height` lines, starting at `first_index`, and the number of groups shown."""
    has_gpus = any(group["gpu_bytes"] or group["gpu_percent"] is not None for group in groups)
    visible_groups = groups[first_index : first_index + max(height - 1, 0)]
    if not visible_groups:
        return [], 0
    columns = {
        title: [title, *map(format_cell, visible_groups)]
        for title, format_cell, _ in _COLUMNS
        if has_gpus or title not in ("GPU", "VRAM")
    }

    def get_location_width() -> int:
        return width - sum(max(map(len, cells)) + len(_GAP) for cells in columns.values())

    for title, _, priority in sorted(_COLUMNS, key=lambda column: column[2]):
        if priority < 9 and get_location_width() < _MIN_LOCATION_WIDTH:
            columns.pop(title, None)
    locations = [
        "WHERE",
        *(_format_location(group, get_location_width()) for group in visible_groups),
    ]
    padded = [_pad_column(cells) for cells in columns.values()]
    rows = [_GAP.join(cells) for cells in zip(*padded, locations, strict=True)]
    lines, rendered_count = [Text(rows[0].ljust(width), "reverse")], 0
    for group, row, next_group in zip(
        visible_groups, rows[1:], [*visible_groups[1:], None], strict=True
    ):
        block = [Text(row, "bold yellow" if group["note"] else "")]
        if group["note"] and (next_group is None or next_group["note"] != group["note"]):
            block.append(Text(f"  ^ {group['note']}", "yellow"))
        if len(lines) + len(block) + (first_index + rendered_count + 1 < len(groups)) > height:
            break
        lines, rendered_count = lines + block, rendered_count + 1
    if remaining_ranks := sum(
        len(group["ranks"]) for group in groups[first_index + rendered_count :]
    ):
        lines.append(Text(f"and {format_count(remaining_ranks, 'more rank')}", "dim"))
    return lines, rendered_count


def _pad_column(cells: list[str]) -> list[str]:
    width = max(map(len, cells))
    return [
        format_cell.ljust(width) if cells[0] in ("RANKS", "STATE") else format_cell.rjust(width)
        for format_cell in cells
    ]


def join_lines(lines: Sequence[Text], width: int) -> Text:
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(lines)
