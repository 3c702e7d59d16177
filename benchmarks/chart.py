"""Draw benchmark.json as one SVG, with a panel for each workload and a bar for each side."""

from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Results

PHASE_COLOURS = {
    "generation": "C0",
    "log-probs": "C4",
    "training": "C1",
    "weight update": "C2",
    "other": "C7",
}
# The workloads that are drawn, with the figure that compares their sides.
PANELS = {
    "long": ("step", "Long responses: seconds a step"),
    "long-random": ("trained_tokens_per_s", "Long responses that end at random: tokens a second"),
    "learning": ("time_to_reward", "Learning: seconds to a reward of 0.65"),
    "short": ("step", "Short responses: seconds a step"),
}


def _draw_phases(axes: Axes, position: int, side: dict[str, Any]) -> None:
    """Cover a step's bar with its phases. One that overlaps others shows only what it adds."""
    start = 0.0
    for phase, colour in PHASE_COLOURS.items():
        seconds = median(run["phases"].get(phase, 0) for run in side["seeds"].values())
        seconds = min(seconds, side["step"] - start)
        if seconds > 0:
            axes.barh(position, seconds, left=start, height=0.6, color=colour, label=phase)
        start += seconds


def _label(value: float | None) -> str:
    if value is None:
        return "not reached"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _draw_panel(axes: Axes, workload: str, sides: dict[str, Any]) -> None:
    figure_name, title = PANELS[workload]
    values = [side[figure_name] for side in sides.values()]
    bars = axes.barh(list(sides), [value or 0 for value in values], height=0.6, color="C9")
    axes.bar_label(bars, list(map(_label, values)), padding=3)
    if figure_name == "step":
        for position, side in enumerate(sides.values()):
            _draw_phases(axes, position, side)
    axes.set_title(title, loc="left", weight="bold", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    axes.invert_yaxis()


@matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9})
def write_chart(results: Results, path: Path) -> None:
    drawn = {name: results[name] for name in PANELS if name in results}
    if not drawn:
        return
    heights = [0.6 + 0.3 * len(sides) for sides in drawn.values()]
    figure = Figure((8.4, 0.7 + sum(heights)), layout="constrained")
    column = figure.subplots(len(drawn), squeeze=False, height_ratios=heights)[:, 0]

    legend = {}
    for axes, (workload, sides) in zip(column, drawn.items(), strict=True):
        _draw_panel(axes, workload, sides)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)

    gpus = {side["setup"]["gpu"] for sides in drawn.values() for side in sides.values()}
    figure.suptitle(f"GRPO on one {' or '.join(sorted(gpus))}")
    figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
