"""Results as one picture: bars for each named workload, curves for a sweep."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dynamo_mm.bench.figures import TITLES
from dynamo_mm.bench.report import number
from dynamo_mm.bench.results import Results, WorkloadInfo, lower_is_better
from dynamo_mm.errors import StartupError

_SWEEP_FIGURES = [
    "output_tokens_per_s",
    "first_token_p50_ms",
    "gap_p50_ms",
    "goodput_per_s",
    "first_token_p99_ms",
    "gap_p999_ms",
]
_AXIS_TITLES = {"rate": "offered requests/s", "concurrency": "requests at a time"}
_STYLE = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "font.size": 9,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.1,
}


def plot(results: Results, path: Path) -> None:
    """The file's suffix chooses its format."""
    panels: list[Callable[[Axes], None]] = []
    if any(workload.point for workload in results.workloads):
        panels += [partial(_curves, results, figure) for figure in _SWEEP_FIGURES]
    panels += [partial(_bars, results, each) for each in results.workloads if not each.point]
    if not panels:
        raise StartupError("The results hold no workload to plot")
    rows = math.ceil(len(panels) / (4 if len(panels) in (7, 8) else 3))
    columns = math.ceil(len(panels) / rows)
    with matplotlib.rc_context(_STYLE):
        picture = Figure(figsize=(3.6 * columns, 2.9 * rows), layout="constrained")
        for index, draw in enumerate(panels, 1):
            draw(picture.add_subplot(rows, columns, index))
        try:
            picture.savefig(path, dpi=130)
        except OSError as error:
            raise StartupError(f"Cannot write {path}: {error.strerror}") from error


def _caption(figure: str) -> str:
    return f"{TITLES[figure]} ({'lower' if lower_is_better(figure) else 'higher'} is better)"


def _bars(results: Results, workload: WorkloadInfo, axes: Axes) -> None:
    """A bar is the median, and its whisker spans the repeats."""
    figure = workload.headline
    for row, server in enumerate(results.servers):
        series = results.series(workload, server)
        middle, end = series.median(figure), 0.0
        if series.failures:
            label = f"{series.failures.total()} of {series.requests} failed"
        elif middle is None:
            label = "not measured"
        else:
            label, end = number(middle), max(series.values(figure))
            whisker = [[middle - min(series.values(figure))], [end - middle]]
            axes.barh(row, middle, 0.6, xerr=whisker, color=f"C{row}", ecolor="0.25")
        axes.annotate(label, (end, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(results.servers)), [server.label for server in results.servers])
    axes.set(title=workload.name, xlabel=_caption(figure), ylim=(len(results.servers) - 0.5, -0.5))
    axes.set_xlim(0, axes.get_xlim()[1] * 1.2)
    axes.locator_params(axis="x", nbins=5)


def _curves(results: Results, figure: str, axes: Axes) -> None:
    sweep = [(each.point, each) for each in results.workloads if each.point]
    loads = [point.value for point, _ in sweep]
    for index, server in enumerate(results.servers):
        series = [results.series(workload, server) for _, workload in sweep]
        if not any(each.trials for each in series):
            continue
        medians = [each.median(figure) for each in series]
        heights = [math.nan if middle is None else middle for middle in medians]
        axes.plot(loads, heights, "o-", color=f"C{index}", markersize=4, label=server.label)
        for load, middle, each in zip(loads, medians, series, strict=True):
            if each.failures:
                axes.annotate(
                    f"{each.failures.total()} failed",
                    (load, middle or 0),
                    (0, 8),
                    textcoords="offset points",
                    ha="center",
                    color=f"C{index}",
                    backgroundcolor="white",
                )
    axes.set(title=_caption(figure), xlabel=_AXIS_TITLES[sweep[0][0].axis])
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.grid(alpha=0.3)
    if figure == _SWEEP_FIGURES[0]:
        axes.legend()
