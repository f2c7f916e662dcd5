"""Results as Markdown: `python -m benchmarks.report RESULTS`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from benchmarks.cases import CASES, GROUPS, named, needed
from benchmarks.claims import Claim
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Measurement
from benchmarks.results import Results

_COLUMNS = {
    "epoch_images": ("Images an epoch", ",.0f"),
    "job_1": ("Epoch 1 with the start, images/s", ",.0f"),
    "epoch_2": ("Epoch 2, images/s", ",.0f"),
    "cpu_us": ("CPU µs an image", ",.0f"),
    "trainer_cpu_us": ("of which a trainer", ",.0f"),
    "read_kb": ("Disk kB an image", ",.0f"),
    "read_mb_s": ("Disk MB/s", ",.0f"),
    "memory_mb": ("Memory, MB", ",.0f"),
    "first_batch_s": ("First batch, s", ".2f"),
    "epoch_wait_ms": ("Epoch wait, ms", ",.0f"),
}
_SLOW_SECOND_EPOCH = 0.75  # of the steady rate; a single epoch is short, and so varies more


def report(results: Results, cases: Iterable[str] = CASES, targets: bool = True) -> str:
    """A table of claims for each group of cases, then every measurement, then the conditions."""
    cases = list(cases)
    taken = [measurement for measurement in needed(cases) if results.attempts(measurement)]
    headings = ["Work and conditions", "Ours", "Against", "Result", *["Target", "Met"] * targets]
    sections = []
    for group in GROUPS.values():
        claims = [claim for case in cases if case in group for claim in group[case] if claim.ours in taken]
        sections.append(_table(headings, [_claim_row(claim, results)[: len(headings)] for claim in claims]))
    headings = ["Measurement", "Images/s", "Range", "Runs", *(title for title, _ in _COLUMNS.values())]
    sections.append(_table(headings, [_measurement_row(measurement, results) for measurement in taken]))
    sections.append("\n".join(f"- {note}" for note in _notes(taken, results)))
    return "\n\n".join(filter(None, sections))


def _claim_row(claim: Claim, results: Results) -> list[str]:
    def figure(measurement: Measurement) -> str:
        median = results.median(measurement, claim.metric)
        return "-" if median is None else f"{median:,.0f}{'/s' if claim.unit == 'x' else claim.unit}"

    value, rival = claim.value(results.median), claim.rival(results.median)
    own, remarks = [figure(claim.ours) if claim.against else "-"], []
    if claim.metric == "rate" and claim.ours.filling_epochs == 1:
        second, steady = (results.median(claim.ours, metric) for metric in ("epoch_2", "rate"))
        if second and steady and second < _SLOW_SECOND_EPOCH * steady:
            own.append(f"epoch 2 alone {second:,.0f}/s")
    if claim.ours.on_disk and (read := results.median(claim.ours, "read_kb")) is not None:
        own.append(f"reads {read:,.0f} kB an image")
    if rival:
        remarks.append(f"{LOADERS[rival.loader].title}, {figure(rival)}")
        if value is not None and not results.interleaved(rival, claim.ours):
            remarks.append("not interleaved")
    if missing := [other.loader for other in claim.against if not results.values(other, claim.metric)]:
        remarks.append(f"not measured: {', '.join(missing)}")
    bound = "≤" if claim.at_most else "≥"
    return [
        claim.text,
        "; ".join(own),
        "; ".join(remarks) or "-",
        "-" if value is None else f"{value:,.{2 if abs(value) < 20 else 0}f}{claim.unit}",
        "-" if claim.target is None else f"{bound} {claim.target:g}{claim.unit}",
        {True: "yes", False: "**no**", None: "-"}[None if value is None else claim.met_by(value)],
    ]


def _measurement_row(measurement: Measurement, results: Results) -> list[str]:
    def cell(metric: str, form: str) -> str:
        median = results.median(measurement, metric)
        return "-" if median is None else format(median, form)

    rates = results.values(measurement, "rate")
    return [
        measurement.name,
        cell("rate", ",.0f"),
        f"{min(rates):,.0f}-{max(rates):,.0f}" if rates else "-",
        str(len(rates)),
        *(cell(metric, form) for metric, (_, form) in _COLUMNS.items()),
    ]


def _notes(taken: list[Measurement], results: Results) -> list[str]:
    settings, loaders, failures = [], [], []
    for measurement in taken:
        loader = LOADERS[measurement.loader]
        for run in results.attempts(measurement):
            settings.append(f"{run['machine']}; {run['data']}; steady runs of {run['seconds']:g} s or more.")
            if error := run.get("error"):
                failures.append(f"Not counted: {measurement.name}: {' '.join(error.split())}")
                continue
            code = f" (source {run['code']})" if run.get("code") else ""
            caveat = f": {loader.caveat}" if loader.caveat else ""
            loaders.append(f"{loader.title} {run['version']}{code}{caveat}.")
            if limit := run.get("memory_limit_mb"):
                settings.append(f"The memory limit is {limit:,.0f} MB, for server, trainer and page cache.")
    return list(dict.fromkeys(settings + loaders + failures))


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print a results file as Markdown.")
    parser.add_argument("results", type=Path)
    parser.add_argument("--case", nargs="+", choices=[*GROUPS, *CASES], metavar="NAME", default=CASES)
    parser.add_argument("--no-targets", action="store_true", help="leave out the targets, as in the manual")
    options = parser.parse_args()
    print(report(Results.read(options.results), named(options.case), targets=not options.no_targets))
