"""The README's chart: `python -m benchmarks.chart RESULTS CHART.svg`."""

import argparse
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import cases
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Measurement
from benchmarks.results import Results

_SOURCE, _DROPIN, _STOCK = cases.PILLOW

# Only bars in one group have done the same work.
_GROUPS = {
    "An unchanged Pillow Dataset, float32, from epoch 2": (_STOCK, _DROPIN, _SOURCE),
    "Decoding the JPEGs in every epoch": (*cases.PEERS, cases.UNCACHED),
    "From epoch 2, when all decoded pixels fit in memory": (cases.DECODED, cases.FFCV_RAW, cases.CACHED),
    "First epoch from disk, page cache dropped, start-up left out": (
        *cases.COLD_PEERS,
        *cases.COLD_FFCV_RAW,
        cases.COLD_DISK,
    ),
    "Four trainers with one seed, in total": (cases.FOUR, cases.FOUR_CACHED),
}
_CACHES = {"none": "no cache", "disk": "prepared disk", "default": "all in memory"}


def draw(results: Results, path: Path) -> None:
    """A bar for each median, in the format that `path` ends with."""
    groups = {
        title: sorted(bars, key=lambda bar: bar[1], reverse=True)
        for title, members in _GROUPS.items()
        if (bars := [(m, rate) for m in members if (rate := results.median(m, "rate"))])
    }
    if not groups:
        raise ValueError("These results hold nothing to draw. Run the no-cache case first.")
    heights = [len(bars) for bars in groups.values()]
    size = (8, 0.3 * sum(heights) + 0.45 * len(groups) + 0.7)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (title, bars) in zip(panels[:, 0], groups.items(), strict=True):
        drawn = axes.barh(
            [_label(measurement) for measurement, _ in bars],
            [rate for _, rate in bars],
            color=["#1f6feb" if m.ours else "#afb8c1" for m, _ in bars],
        )
        axes.bar_label(drawn, fmt="{:,.0f}", padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0, labelbottom=False)
        axes.margins(x=0.1)
    last = results.records[-1]
    work = "Images/s, RandomResizedCrop(224) and flip, to uint8 unless stated"
    figure.supxlabel(f"{work}\n{last['data']}\n{last['machine']}", fontsize=9)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)


def _label(measurement: Measurement) -> str:
    title = LOADERS[measurement.loader].title
    if measurement.ours:
        return f"{title}, {_CACHES[measurement.cache]}"
    return f"{title} (float32)" if measurement.workload == "crop-float" else title


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw a results file as an SVG or PNG chart.")
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    draw(Results.read(arguments.results), arguments.chart)
