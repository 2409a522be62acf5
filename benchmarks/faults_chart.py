"""Draws the time lost to each fault, on a log scale."""

import math
from pathlib import Path

from faults_plan import CRASHES, HANGS, RANK_COUNT, TITLES
from faults_tables import Results, format_time, format_title
from launchers import LAUNCHERS

_COLOURS = {"launchpad": "#0072b2", "torchrun": "#e69f00", "ft_launcher": "#009e73"}
_MIN_S = 0.05


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = {"Crashes": results.list_kinds(CRASHES), "Hangs": results.list_kinds(HANGS)}
    panels = {title: kinds for title, kinds in panels.items() if kinds}
    figure = Figure(figsize=(11, 7), layout="constrained")
    slot_count = len(results.launchers) + 1
    for axes, (title, kinds) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        longest_s = 1.0
        for row, kind in enumerate(kinds):
            for slot, launcher in enumerate(results.launchers):
                lost, position = results.get_time_lost(launcher, kind), row * slot_count + slot
                end_s = lost.low if lost and lost.low < math.inf else _MIN_S
                axes.barh(
                    position, end_s - _MIN_S, left=_MIN_S, height=0.85, **_get_style(launcher)
                )
                axes.text(end_s * 1.08, position, format_time(lost), va="center", fontsize=8)
                longest_s = max(longest_s, end_s)
        axes.set_title(title)
        axes.set_xscale("log")
        axes.set_xlim(_MIN_S, longest_s * (longest_s / _MIN_S) ** 0.25)
        axes.xaxis.set_major_formatter("{x:g}")
        tick_positions = [row * slot_count + slot_count / 2 - 1 for row in range(len(kinds))]
        axes.set_yticks(tick_positions, [TITLES[kind] for kind in kinds])
        axes.set_ylim(len(kinds) * slot_count - 1, -1)
        axes.spines[["top", "right"]].set_visible(False)
    legend_handles = [
        Patch(label=format_title(launcher), **_get_style(launcher))
        for launcher in results.launchers
    ]
    figure.legend(
        handles=legend_handles, loc="outside upper center", ncols=len(legend_handles), frameon=False
    )
    label = f"Seconds from the fault to the next step ({RANK_COUNT} CPU ranks, log scale)"
    figure.supxlabel(label, fontsize=10)
    figure.savefig(path, dpi=100)


def _get_style(name: str) -> dict[str, object]:
    launcher = LAUNCHERS[name]
    colour = _COLOURS[launcher.program]
    if launcher.is_tuned:
        return {"facecolor": "white", "edgecolor": colour, "hatch": "////"}
    return {"facecolor": colour, "edgecolor": colour}
