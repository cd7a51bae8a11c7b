"""The ablation as a figure, after the paper's figure 7."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from flforensics_sim.tables import ABLATION_COLUMNS


def draw_ablation(result: Mapping[str, Any], *paths: Path) -> None:
    profiles = result["profiles"]
    keys = [key for key in ABLATION_COLUMNS if profiles["complete"][key] is not None]
    figure = Figure(figsize=(2.1 * len(keys) + 1.6, 3.2), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys), sharey=True), keys, strict=True):
        bars = axes.barh(list(profiles), [100 * row[key] for row in profiles.values()])
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.set(title=f"{ABLATION_COLUMNS[key]} (%)", xlim=(0, 120), xticks=[0, 50, 100])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].invert_yaxis()
    for path in paths:
        figure.savefig(path, dpi=150)
