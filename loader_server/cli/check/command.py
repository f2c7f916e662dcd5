"""`loader-server check`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import click

from loader_server.cli.check.audit import Findings, audit, class_counts, omissions
from loader_server.cli.options import chosen, config_option, datasets_argument, workers_option
from loader_server.cli.terminal import progress, say
from loader_server.config.reader import read_config
from loader_server.workers.executor import Executor

_CLASSES_SHOWN = 20


@click.command("check")
@datasets_argument
@config_option
@workers_option
@click.option("--all-classes", is_flag=True, help=f"List every class, even above {_CLASSES_SHOWN}.")
def command(names: tuple[str, ...], path: str, workers: str | None, all_classes: bool) -> None:
    """Read every sample, and name the bad ones.

    Each image is decoded whole and strictly, then put through its transforms. Class counts and sizes are
    reported too. The exit code is 1 if any sample is bad.
    """
    config = read_config(path, workers=workers)
    datasets, bad = chosen(config, names), 0
    with closing(Executor(config, datasets)) as executor:
        for name in datasets:
            size = executor.size(name)
            with progress(name, size) as advance:
                findings = audit(executor, name, advance)
            say(f"{name}: {size:,} samples, {len(findings.bad) or 'none'} bad")
            for line in [*_classes(executor.call(name, class_counts), all_classes), *_sizes(findings)]:
                say(f"  {line}")
            for omission in executor.call(name, omissions):
                say(f"  left out {omission}")
            for index in sorted(findings.bad):
                say(f"  bad: {findings.bad[index].removeprefix(f'{name}: ').rstrip()}")
            bad += len(findings.bad)
    if bad:
        raise click.ClickException(f"Bad samples: {bad:,}. Fix or remove them.")


def _classes(counts: dict[str, int], everything: bool) -> Iterator[str]:
    if not counts:
        return
    shown, note = list(counts.items()), ""
    if len(shown) > _CLASSES_SHOWN and not everything:
        ranked, half = Counter(counts).most_common(), _CLASSES_SHOWN // 2
        shown, note = ranked[:half] + ranked[-half:], f", of which the {half} largest and {half} smallest"
    yield f"classes: {len(counts):,}{note}"
    width = len(f"{max(counts.values()):,}")
    yield from (f"  {count:>{width},}  {name}" for name, count in shown)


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
