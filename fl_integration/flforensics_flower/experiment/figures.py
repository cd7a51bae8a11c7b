"""A run's plots, after figures 3 to 7 of the paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flforensics_sim.figures import draw_ablation

Result = Mapping[str, Any]
_UTILITY = {
    "accuracy": "Accuracy",
    "asr": "ASR",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
}
_FORENSIC = {
    "lcr": "LCR",
    "hcir_local": "Local HCIR",
    "hcir_external": "External HCIR",
    "bcs": "BCS",
}
_FORENSIC |= {"eas": "EAS", "aa": "AA", "far": "FAR", "ems": "EMS"}
_OUTCOMES = {"tp": "Caught", "fn": "Missed", "fp": "Wrongly flagged", "tn": "Rightly passed"}


def _panels(count: int, width: float = 4.6) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(width * count, 3.2), layout="constrained")
    figure.subplots(1, count)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def _bars(axes: Axes, title: str, values: Mapping[str, float | None], form: str = "%.3f") -> None:
    known = {name: value for name, value in values.items() if value is not None}
    axes.bar_label(axes.barh(list(known), list(known.values())), fmt=form, padding=2)
    axes.set(title=title, xlim=(0, 1.2 * max(1, *known.values())))
    axes.invert_yaxis()


def _utility(result: Result, rounds: Sequence[Result]) -> Figure:
    figure, (left, right) = _panels(2)
    _bars(left, "Utility and detection", {name: result[key] for key, name in _UTILITY.items()})
    for key in ("accuracy", "asr"):
        if result[key] is not None:
            right.plot(
                *zip(*((r["round"], r[key]) for r in rounds), strict=True),
                ".-",
                label=_UTILITY[key],
            )
    right.set(title="By round", xlabel="Round", ylim=(0, 1))
    right.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    right.legend(frameon=False)
    return figure


def _outcomes(result: Result) -> Figure:
    figure, panels = _panels(len(_OUTCOMES), 2.9)
    for axes, (key, title) in zip(panels, _OUTCOMES.items(), strict=True):
        _bars(axes, title, {name: row[key] for name, row in result["detectors"].items()}, "%d")
    figure.suptitle("Client-rounds, on the same updates")
    return figure


def _forensics(result: Result) -> Figure:
    figure, [axes] = _panels(1, 6)
    title = f"Evidence and attribution (ART {result['art_ms']:.3f} ms)"
    _bars(axes, title, {name: result[key] for key, name in _FORENSIC.items()})
    return figure


def _quality(result: Result) -> Figure:
    figure, [axes] = _panels(1, 6)
    _bars(axes, "FQI with each detector", {n: row["fqi"] for n, row in result["detectors"].items()})
    return figure


def draw(result: Result, rounds: Sequence[Result], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    figures = {
        "3-utility": _utility(result, rounds),
        "4-outcomes": _outcomes(result),
        "5-forensics": _forensics(result),
        "6-fqi": _quality(result),
    }
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=130)
    draw_ablation(result["ablation"], folder / "7-ablation.png")
