"""`loader-server check`."""

from collections.abc import Iterator
from contextlib import closing

import click

from loader_server.cli.check.annotations import Tally
from loader_server.cli.check.audit import Findings, audit, class_counts, class_names, omissions, sample_name
from loader_server.cli.check.questions import about_dataset, shared_files
from loader_server.cli.options import chosen, config_option, datasets_argument, workers_option
from loader_server.cli.terminal import progress, say
from loader_server.config.model import DatasetConfig
from loader_server.config.reader import read_config
from loader_server.sources.labels.numbering import BACKGROUND, UNUSED
from loader_server.workers.executor import Executor

_CLASSES_SHOWN = 20
_NO_OBJECTS = (UNUSED, BACKGROUND)


@click.command("check")
@datasets_argument
@config_option
@workers_option
@click.option("--all-classes", is_flag=True, help=f"List every class, even above {_CLASSES_SHOWN}.")
def command(names: tuple[str, ...], path: str, workers: str | None, all_classes: bool) -> None:
    """Read every sample, and name the bad ones.

    Each image is decoded whole and strictly, then put through its transforms. Classes, objects, mask values,
    sizes and what is left out are reported too, and what is seldom meant is questioned. The exit code is 1 if
    any sample is bad.
    """
    config = read_config(path, workers=workers)
    datasets, options = chosen(config, names), config.settings.datasets
    found: dict[str, Findings] = {}
    with closing(Executor(config, datasets)) as executor:
        for name in datasets:
            size = executor.size(name)
            with progress(name, size) as advance:
                found[name] = findings = audit(executor, name, advance)
            say(f"{name}: {size:,} samples, {len(findings.bad) or 'none'} bad")
            for line in _report(executor, name, findings, options[name], all_classes):
                say(f"  {line}")
        for one, other, count, ours, theirs in shared_files(found, options):
            say(
                f"question: {count:,} of the images in {other} are identical to images in {one}, such as "
                f"{executor.call(other, sample_name, theirs)} and {executor.call(one, sample_name, ours)}. "
                "Is that meant? A score on them would be too good."
            )
    if bad := sum(len(findings.bad) for findings in found.values()):
        raise click.ClickException(f"Bad samples: {bad:,}. Fix or remove them.")


def _report(
    executor: Executor, name: str, findings: Findings, options: DatasetConfig, everything: bool
) -> Iterator[str]:
    counts, classes = executor.call(name, class_counts), executor.call(name, class_names)
    if counts:
        yield from _table(f"classes: {len(counts):,}", [(n, text) for text, n in counts], everything)
    for field, tally in findings.tallies.items():
        yield from _annotations(field, tally, [] if counts else classes, everything)
    yield from _sizes(findings)
    yield from (f"left out {omission}" for omission in executor.call(name, omissions))
    if findings.animations:
        yield f"left out all frames but the first of animations: {findings.animations:,}"
    yield from (f"question: {question}" for question in about_dataset(findings, counts, options))
    for index in sorted(findings.bad):
        yield f"bad: {findings.bad[index].removeprefix(f'{name}: ').rstrip()}"


def _annotations(field: str, tally: Tally, classes: list[str], everything: bool) -> Iterator[str]:
    names, total = dict(enumerate(classes)), tally.items.total()
    labels = sorted(tally.items.keys() | {label for label in names if names[label] not in _NO_OBJECTS})
    rows = []
    for label in labels:
        images = f"in {tally.images[label]:,} image{'s' * (tally.images[label] != 1)}"
        if tally.ignore is None:
            points = f", with {tally.keypoints[label]:,} keypoints" if tally.keypoints else ""
            text = f"{names.get(label, label)}, {images}{points}"
        else:
            meaning = names.get(label) or ("ignored" if label == tally.ignore else "no class" * bool(names))
            text = (
                f"value {label}{f' ({meaning})' * bool(meaning)}, {tally.items[label] / total:.1%}, {images}"
            )
        rows.append((tally.items[label], text))
    title = (
        f"objects: {total:,}, in {len(rows):,} classes"
        if tally.ignore is None
        else f"pixels of {field}: {len(rows):,} values"
    )
    yield from _table(title, rows, everything)
    if tally.empty:
        yield f"images with no object: {tally.empty:,}"


def _table(title: str, rows: list[tuple[int, str]], everything: bool) -> Iterator[str]:
    if len(rows) > _CLASSES_SHOWN and not everything:
        ranked, half = sorted(rows, key=lambda row: -row[0]), _CLASSES_SHOWN // 2
        rows = ranked[:half] + ranked[-half:]
        title += f", of which the {half} largest and {half} smallest"
    yield title
    width = max((len(f"{count:,}") for count, _ in rows), default=0)
    yield from (f"  {count:>{width},}  {text}" for count, text in rows)


def _sizes(findings: Findings) -> Iterator[str]:
    if sizes := sorted(findings.stored.elements(), key=lambda size: size[0] * size[1]):
        least, middle, most = ("{} x {}".format(*sizes[at]) for at in (0, len(sizes) // 2, -1))
        spread = f"smallest {least}, median {middle}, largest {most}"
        yield f"images (width x height): {spread if len(findings.stored) > 1 else f'all {least}'}"
    shapes = [str(list(shape)) for shape, _ in findings.transformed.most_common()]
    if len(shapes) == 1:
        yield f"after the transforms: all {shapes[0]}"
    elif shapes:
        yield f"after the transforms: {len(shapes):,} shapes, such as {shapes[0]} and {shapes[1]}"
        yield "  To be stacked into batches, they need a crop or a Resize to a height and width."
