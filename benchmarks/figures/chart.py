"""The bar chart of adflow beside its peers."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.results import Results
from benchmarks.scenarios import SCENARIOS

_PANELS = {
    "per_s": "Clicks a second (more is better)",
    "cpu_s_per_million": "CPU seconds per million",
    "peak_mib": "Peak memory, MiB",
}


def draw_chart(file: Path, results: Results, names: Sequence[str]) -> None:
    import matplotlib  # Slow to import, and a run has no use for it.
    from matplotlib.figure import Figure

    names = sorted(names, key=lambda name: results[name]["per_s"])
    most = max(results[name]["records"] for name in names)
    labels = [SCENARIOS[name].title + (" *" if results[name]["records"] < most else "") for name in names]
    colours = ["#1f6feb" if name.startswith("adflow") else "#9aa4af" for name in names]
    # A fixed salt and no date, so that the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "adflow", "svg.fonttype": "none", "font.size": 10}):
        figure = Figure(figsize=(10, 1 + 0.36 * len(names)), layout="constrained")
        panels = figure.subplots(1, len(_PANELS), sharey=True, width_ratios=(2, 1, 1))
        for panel, (key, title) in zip(panels, _PANELS.items(), strict=True):
            bars = panel.barh(labels, [results[name][key] for name in names], color=colours)
            panel.bar_label(bars, fmt="{:,.0f}", padding=3)
            panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
            panel.margins(x=0.25, y=0.02)
            panel.set_xticks([])
            panel.tick_params(left=False)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        if any(label.endswith("*") for label in labels):
            figure.supxlabel("* on fewer clicks", x=0.01, ha="left", fontsize=9)
        figure.savefig(file, metadata={"Date": None})
