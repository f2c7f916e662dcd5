"""`loader-server demo`."""

import tempfile
from pathlib import Path
from statistics import fmean

import click

from loader_server.cli.demo.folders import training_folder
from loader_server.cli.demo.shapes import draw_shapes
from loader_server.cli.terminal import bars, say
from loader_server.errors import ServerError
from loader_server.server.launch import start
from loader_server.server.probe import ask_report
from loader_server.server.serving import ready_line

_IMAGES = 800
_INTERVALS = 6


@click.command("demo")
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--steps", type=click.IntRange(_INTERVALS), default=300, show_default=True, help="For each model."
)
def command(folder: Path | None, steps: int) -> None:
    """Train three small models from one server.

    With no FOLDER it draws its own images. FOLDER holds a subfolder of images for each class; up to 1,200
    of them are used. Nothing is downloaded, and nothing is left behind.
    """
    with tempfile.TemporaryDirectory(prefix="loader-demo-") as scratch:
        if folder is None:
            say(f"Drawing {_IMAGES} images of circles, squares, stars and triangles.")
            draw_shapes(folder := Path(scratch), _IMAGES)
        _demonstrate(training_folder(folder), steps)
    say("\nNext, on your own data: loader-server init FOLDER")


def _demonstrate(root: Path, steps: int) -> None:
    # Importing torch takes seconds, which --help should not cost.
    from loader_client import LoaderError
    from loader_server.cli.demo.sweep import demo_config, make_trials, train_together

    with start(demo_config(root)) as server:
        say(ready_line(ask_report(server.address)))
        trials = make_trials(server.address, root)
        say(f"\nTraining {len(trials)} models at once, each with its own learning rate.")
        with bars("{task.fields[loss]}") as display:
            tasks = [display.add_task(f"lr {trial.rate:g}", total=steps, loss="") for trial in trials]

            def show() -> None:
                for task, trial in zip(tasks, trials, strict=True):
                    loss = f"loss {fmean(trial.losses[-20:]):.2f}" if trial.losses else ""
                    display.update(task, completed=len(trial.losses), loss=loss)
                display.refresh()

            try:
                train_together(trials, steps, show)
            except LoaderError as error:
                raise ServerError(str(error)) from None
        report = ask_report(server.address)
    say("\nMean loss, from the first steps to the last:")
    for trial in trials:
        cuts = [slice(steps * n // _INTERVALS, steps * (n + 1) // _INTERVALS) for n in range(_INTERVALS)]
        say(f"  lr {trial.rate:<6g} {' > '.join(f'{fmean(trial.losses[cut]):.2f}' for cut in cuts)}")
    used = sum(int(trial.batches.stats()["samples"]) for trial in trials)
    say(
        f"\nThe models used {used:,} augmented images. The server made {report.made:,}, so sharing saved "
        f"{max(0, 1 - report.made / used):.0%} of the work.\nIt decoded {report.cache.misses:,} files, where a "
        f"DataLoader for each model would have decoded {used:,}."
    )
