"""`python -m benchmarks PHOTOS_FOLDER`: run the cases and print the report."""

import argparse
import sys
from pathlib import Path

from benchmarks.cases import CASES, GROUPS, named, needed
from benchmarks.data import COPIES, open_data
from benchmarks.loaders import LOADERS
from benchmarks.report import report
from benchmarks.results import Results, append
from benchmarks.rounds import take


def main() -> int:
    """Returns 1 if a run failed or did not count. A missed target is a result, not a failure."""
    options = _parser().parse_args()
    cases = named(options.case or CASES)
    measurements = [m for m in needed(cases) if m.loader in options.only]
    data = open_data(options.photos, options.work, options.copies)
    path = options.json or data.root / "results.jsonl"
    earlier = Results.read(path) if path.exists() else Results([])
    errors = []
    for record in take(measurements, data, options.seconds, options.runs, options.peers_python, earlier):
        append(path, record)
        errors.append(record.get("error"))
    if not options.runs:
        return int(any(errors))
    if not path.exists():
        raise ValueError("Nothing was measured. Choose other cases or loaders.")
    print(report(Results.read(path), cases))
    print(f"\nEvery run is in {path}", file=sys.stderr)
    return int(any(errors))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time loader-server beside other loaders."
    )
    add = parser.add_argument
    add("photos", type=Path, help="a folder of JPEG photos, at any depth")
    add(
        "--case",
        action="extend",
        nargs="+",
        choices=[*GROUPS, *CASES],
        metavar="NAME",
        help="cases, or groups of them (default: all). "
        + " ".join(f"{g}: {', '.join(cases)}." for g, cases in GROUPS.items()),
    )
    add("--seconds", type=_positive, default=10, help="length of a run (default: %(default)s)")
    add(
        "--runs",
        type=int,
        default=3,
        help="runs of each measurement, counting those in the file; 0 only makes the data (default: %(default)s)",
    )
    add("--copies", type=_count, default=COPIES, help="files to make (default: %(default)s)")
    add("--peers-python", default=sys.executable, metavar="PATH", help="the Python with the peers")
    add(
        "--only",
        type=_loaders,
        default=list(LOADERS),
        metavar="LOADER,...",
        help=f"any of {', '.join(LOADERS)} (default: all)",
    )
    add(
        "--work",
        type=Path,
        default=Path.home() / ".cache" / "loader-server-benchmarks",
        metavar="DIR",
        help="where the data sets are kept (default: %(default)s)",
    )
    add("--json", type=Path, metavar="FILE", help="append runs here (default: beside the data)")
    return parser


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def _count(text: str) -> int:
    _positive(text)
    return int(text)


def _loaders(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in LOADERS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(LOADERS)}")
    return names


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
