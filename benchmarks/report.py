"""Results as Markdown: `python -m benchmarks.report RESULTS`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from benchmarks.cases import CASES, needed
from benchmarks.claims import Claim
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Measurement
from benchmarks.results import Results

_COLUMNS = {
    "cpu_us": ("CPU µs an image", ",.0f"),
    "trainer_cpu_us": ("of which a trainer", ",.0f"),
    "memory_mb": ("Memory, MB", ",.0f"),
    "worker_mb": ("Worker memory, MB", ",.0f"),
    "first_batch_s": ("First batch, s", ".2f"),
    "epoch_wait_ms": ("Epoch wait, ms", ",.0f"),
}


def report(results: Results, cases: Iterable[str] = CASES) -> str:
    cases = list(cases)
    taken = [measurement for measurement in needed(cases) if results.attempts(measurement)]
    claims = [
        [case, *_claim_row(claim, results.beside(claim.ours))]
        for case in cases
        for claim in CASES[case]
        if claim.ours in taken
    ]
    headings = ["Measurement", "Images/s", "Range", "Runs", *(t for t, _ in _COLUMNS.values())]
    sections = [
        _table(["Case", "Claim", "Result", "Target", "Met", "Against"], claims),
        _table(headings, [_measurement_row(measurement, results) for measurement in taken]),
        "\n".join(f"- {note}" for note in _notes(taken, results)),
    ]
    return "\n\n".join(filter(None, sections))


def _claim_row(claim: Claim, results: Results) -> list[str]:
    value, rival = claim.value(results.median), claim.rival(results.median)
    remarks = []
    if rival:
        remarks.append(f"{LOADERS[rival.loader].title}, {results.median(rival, 'rate'):,.0f}/s")
        if results.invocation(rival) != results.invocation(claim.ours):
            remarks.append("not interleaved")
    if missing := [other.loader for other in claim.against if not results.values(other, "rate")]:
        remarks.append(f"not measured: {', '.join(missing)}")
    bound = "≤" if claim.at_most else "≥"
    return [
        claim.text,
        "-" if value is None else f"{value:,.{2 if value < 20 else 0}f}{claim.unit}",
        "-" if claim.target is None else f"{bound} {claim.target:g}{claim.unit}",
        {True: "yes", False: "**no**", None: "-"}[None if value is None else claim.met_by(value)],
        "; ".join(remarks),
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
            settings.append(f"{run['machine']}; {run['data']}; runs of {run['seconds']:g} s.")
            if error := run.get("error"):
                failures.append(f"Not counted: {measurement.name}: {' '.join(error.split())}")
            else:
                caveat = f": {loader.caveat}" if loader.caveat else ""
                loaders.append(f"{loader.title} {run['version']}{caveat}.")
    return list(dict.fromkeys(settings + loaders + failures))


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print a results file as Markdown.")
    parser.add_argument("results", type=Path)
    print(report(Results.read(parser.parse_args().results)))
