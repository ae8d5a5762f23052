"""The chart of a run: each workload's gain over the baseline, replayed and eager."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from ostinato.cli.bench.results import OVER_PEERS, PHASES, Results, mean_gains
from ostinato.cli.text import printable

SERIES = {
    "replayed_ms": ("both replayed from a CUDA graph", "#1f5fa8"),
    "eager_ms": ("both called eagerly", "#f0a848"),
    OVER_PEERS: ("over the fastest of torch.nn and the other engines", "#3d8f5f"),
}
STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "ostinato", "text.parse_math": False}
LINE_HEIGHT = 0.8  # of the distance between two workloads, shared by their bars
GAP = 0.5  # between regimes
MEAN = "geometric mean"

# A line of the chart: its label, its height, and its gains by phase and metric.
Line = tuple[str, float, dict[str, dict[str, float]]]


def draw(results: Results, path: Path) -> None:
    """Write the chart of the rows that passed, in the format that the file name asks for."""
    lines, setup = _lines(results), results.setup
    depth = lines[-1][1]
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 1.9 + 0.3 * depth), layout="constrained")
        panels = figure.subplots(1, len(PHASES), sharex=True, sharey=True)
        for panel, phase in zip(panels, PHASES, strict=True):
            _draw_panel(panel, phase, lines, printable(setup.baseline))
        panels[0].set_yticks([height for _, height, _ in lines], [label for label, _, _ in lines])
        panels[0].set_ylim(depth + LINE_HEIGHT, -LINE_HEIGHT)
        for label in panels[0].get_yticklabels():
            label.set_fontweight("bold" if label.get_text().startswith(MEAN) else "normal")
        kernels = "Ostinato's plain-Triton kernels" if setup.portable else "Ostinato"
        title = printable(f"{kernels} against {setup.baseline} on {setup.device}")
        figure.suptitle(title + f", {setup.threads} threads" * (setup.threads > 1), fontsize=13, fontweight="bold")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(path, dpi=150)


def _lines(results: Results) -> list[Line]:
    """Each group's geometric mean, then its workloads, with a gap where the regime changes."""
    lines: list[Line] = []
    height = 0.0
    for name, rows in results.groups().items():
        entries = [(printable(row.workload.name), row.workload.regime, [row]) for row in rows]
        if len(rows) > 1:
            entries.insert(0, (f"{MEAN}\n{len(rows)} {name} rows", MEAN, rows))
        for index, (label, regime, members) in enumerate(entries):
            height += GAP * (index > 0 and regime != entries[index - 1][1])
            lines.append((label, height, {phase: mean_gains(members, phase) for phase in PHASES}))
            height += 1
        height += 2 * GAP
    return lines


def _draw_panel(panel: Axes, phase: str, lines: list[Line], baseline: str) -> None:
    metrics = [metric for metric in SERIES if all(metric in gains[phase] for _, _, gains in lines)]
    thickness = LINE_HEIGHT / len(metrics)
    for index, metric in enumerate(metrics):
        mode, color = SERIES[metric]
        gains = [by_phase[phase][metric] for _, _, by_phase in lines]
        heights = [height - LINE_HEIGHT / 2 + (index + 0.5) * thickness for _, height, _ in lines]
        # Bars start at parity, so a loss points left.
        bars = panel.barh(heights, [gain - 1 for gain in gains], thickness, left=1, color=color, label=mode)
        panel.bar_label(bars, [f"{gain:.2f}" if gain < 1 else f"{gain:.1f}" for gain in gains], padding=2, fontsize=7)
    panel.set_xscale("log", base=2)
    panel.use_sticky_edges = False
    panel.margins(x=0.08)
    panel.xaxis.set_major_locator(LogLocator(base=2, numticks=12))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.axvline(1, color="#333333", linewidth=1)
    panel.grid(axis="x", color="#e3e3e3")
    panel.set_axisbelow(True)
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    panel.set_title(phase.capitalize(), fontsize=11)
    panel.set_xlabel(f"times as fast as {baseline}")
