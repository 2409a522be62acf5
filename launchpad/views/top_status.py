"""Builds the data that `top` displays and `top --json` prints. Pure."""

from typing import Any

from launchpad.record.rank_groups import (
    get_live_status,
    get_step_rate,
    group_ranks,
    summarize_stall,
)
from launchpad.record.report import Report, count_restarts

_RUN_KEYS = ("id", "state", "reason", "command", "seconds", "scheduler")


def build_top_status(report: Report, now: float, *, per_rank: bool = False) -> dict[str, Any]:
    live, attempts, checkpoint = get_live_status(report), report["attempts"], report["checkpoint"]
    ranks, groups = live.get("ranks", []), group_ranks(live, per_rank=per_rank)
    failed = next((attempt for attempt in reversed(attempts) if attempt["cause"]), None)
    progress = live.get("progress")
    return {
        **{key: report[key] for key in _RUN_KEYS},
        "attempt": attempts[-1]["number"] if attempts else None,
        "restarts": count_restarts(report),
        "last_failure": failed
        and {
            "cause": failed["cause"],
            "ranks": failed["ranks"],
            "age_s": max(now - failed["ended"], 0),
        },
        "checkpoint": checkpoint and checkpoint | {"age_s": max(now - checkpoint["time"], 0)},
        "goodput": report["goodput"]["share"],
        "steps_per_s": get_step_rate(ranks),
        "look_age_s": max(now - live["time"], 0) if "time" in live else None,
        "quiet_s": max(live["time"] - progress["worked"], 0) if progress else None,
        "is_paused": bool(live.get("pause") or live.get("stall")),
        "is_stalled": bool(live.get("stall")),
        "who_waits": summarize_stall(live, groups),
        "silent_nodes": live.get("silent_nodes", []),
        "groups": list(map(vars, groups)),
        "ranks": ranks,
    }
