"""What is no fault, but is seldom meant."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from loader_server.cli.check.audit import Findings
from loader_server.config.model import DatasetConfig
from loader_server.sources.labels.splits import role

_NUMBERED = re.compile(r"(\D*)(\d{1,18})(\D*)")
_LISTED = 12


def about_dataset(findings: Findings, counts: list[tuple[str, int]], options: DatasetConfig) -> Iterator[str]:
    present = [name for name, count in counts if count]
    if len(present) == 1 and findings.size > 1:
        yield (
            f"Every sample has the class {present[0]!r}. Is that meant? Check where the labels come from, or "
            "write `labels: false`."
        )
    for name, tally in findings.tallies.items():
        if tally.ignore is not None and len(values := tally.items.keys() - {tally.ignore}) < 2:
            held = f"only the class {min(values)}" if values else "no class"
            yield f"The {name} files hold {held}. Is that meant? Check `label_map` and `ignore`."
        elif not tally.items:
            yield "No image has an object. Is that meant?"
    if options.source.get("classes") is None:
        yield from _about_order([name for name, _ in counts])
    if findings.dull:
        yield (
            f"{findings.dull:,} of the files of more than 8 bits arrive nearly black or flat. Are they just dark? "
            "If not, set `range` to the values that they hold."
        )


def _about_order(classes: Sequence[str]) -> Iterator[str]:
    found = [match for name in classes if (match := _NUMBERED.fullmatch(name))]
    if len(found) < len(classes) or len({(match[1], match[3]) for match in found}) != 1:
        return
    by_value = [match[0] for match in sorted(found, key=lambda match: int(match[2]))]
    if by_value != list(classes) and list(classes) == sorted(classes):
        label = next(label for label, name in enumerate(classes) if name != by_value[label])
        shown = ", ".join(by_value if len(by_value) <= _LISTED else [*by_value[:3], "...", by_value[-1]])
        yield (
            f"The classes are numbers, but are sorted as text: {classes[label]!r} has the label {label}. Is that "
            f"meant? To number them by value, write `classes: [{shown}]`."
        )


def shared_files(
    findings: Mapping[str, Findings], datasets: Mapping[str, DatasetConfig]
) -> Iterator[tuple[str, str, int, int, int]]:
    """Two splits, how many of the second's images are in the first, and the indices of one in each."""
    for one, other in itertools.combinations(findings, 2):
        roles = {role(one), role(other)}
        is_one_set = datasets[one].source == datasets[other].source and roles != {"training", "evaluation"}
        ours, theirs = findings[one].hashes, findings[other].hashes
        shared = np.flatnonzero(np.isin(theirs, ours) & (theirs != 0))
        if len(shared) and not is_one_set and roles != {"training"}:
            yield one, other, len(shared), int((ours == theirs[shared[0]]).argmax()), int(shared[0])
