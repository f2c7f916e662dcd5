"""A dataset's list of transforms, arranged for running."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from loader_server.decode.photo import DecodedOnce, Pixels
from loader_server.errors import ServerError
from loader_server.pipeline.leaves import AsTensor, Finished
from loader_server.transforms.closing import Closing, Unchanged
from loader_server.transforms.containers import spliced
from loader_server.transforms.conversion import Conversion, check_channels
from loader_server.transforms.erase import RandomErasing
from loader_server.transforms.exchange import take_back
from loader_server.transforms.floats import Floats
from loader_server.transforms.nesting import count_draws, run
from loader_server.transforms.scene import Deferred, Scene
from loader_server.transforms.step import Draws, Step
from loader_server.transforms.views import Views


def split_lead(steps: Sequence[Step]) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    """The steps before the first random one, whose result can be cached, and the rest."""
    steps = _plain(steps)
    lead = list(takewhile(lambda s: not (s.draws or _makes_floats(s) or isinstance(s, Views)), steps))
    while lead and isinstance(lead[-1], Closing):  # Or a random crop would follow a whole decode.
        lead.pop()
    return tuple(lead), tuple(steps[len(lead) :])


def _plain(steps: Sequence[Step]) -> list[Step]:
    return [step for step in spliced(steps) if not isinstance(step, Unchanged)]


def _makes_floats(step: Step) -> bool:
    return isinstance(step, Closing) and step.makes_floats


class Chain:
    """Steps for the loader, then either views with chains of their own, or what is left to the client.

    The steps that make floats wait for the end of the list, unless a step after them needs the floats.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps: tuple[Step, ...] = ()
        self._views: list[Chain] = []
        self._closing: tuple[Step, ...] = ()
        self._erasers: tuple[RandomErasing, ...] = ()
        steps, conversion = _plain(steps), Conversion()
        for number, step in enumerate(steps):
            rest = steps[number + 1 :]
            if isinstance(step, Closing) and step.makes_floats:
                self._closing += (step,)
                conversion = step.convert(conversion)
            elif isinstance(step, Views):
                self._views = [Chain([*self._closing, *branch, *rest]) for branch in step.branches]
                break
            elif not self._closing:
                self._steps += (step,)
            elif isinstance(step, RandomErasing) and all(isinstance(later, RandomErasing) for later in rest):
                self._erasers += (step,)
            elif step.commutes(conversion):
                self._steps += (step,)
            else:
                self._steps += (*self._closing, step)
                self._closing, conversion = (), Conversion()
        self.finish = conversion.finish(tuple(eraser.fill for eraser in self._erasers))
        self._own_draws = count_draws(self._steps)
        self.draws: int = self._own_draws + count_draws(self._erasers) + sum(v.draws for v in self._views)

    def __call__(self, scene: Scene, draws: Draws) -> object:
        """The finished image, or a list of views."""
        run(self._steps, scene, draws)
        return (self._split if self._views else self._close)(scene, draws[self._own_draws :])

    @property
    def stackable(self) -> bool:
        whole = all(type(step).on_stack is not Step.on_stack for step in self._steps)
        return whole and not self._views and not self._erasers

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels | None:
        """Run a `stackable` chain on images of one size, which it may overwrite."""
        if self.finish and len(self.finish.scale) > images.shape[3]:
            return None
        for step in self._steps:
            result = step.on_stack(images, draws[:, : step.draws])
            if result is None:
                return None
            images, draws = result, draws[:, step.draws :]
        return images

    def _close(self, scene: Scene, draws: Draws) -> object:
        if scene.result is not None:
            return self._close_here(scene, draws)
        pixels = scene.pixels()
        if self.finish:
            check_channels("Normalize", len(self.finish.scale), pixels.shape[2])
        if not self._erasers:
            return Finished(pixels, self.finish)
        rectangles = []
        for eraser in self._erasers:
            check_channels("RandomErasing", len(eraser.fill), pixels.shape[2])
            rectangles.append(eraser.rectangle(*scene.size, draws[: eraser.draws]))
            draws = draws[eraser.draws :]
        return Finished(pixels, self.finish, np.array(rectangles, np.int32))

    def _close_here(self, scene: Scene, draws: Draws) -> object:
        """For what is not uint8, and so cannot be left to the client."""
        if not scene.is_image and isinstance(crops := scene.result, list | tuple) and self._closing:
            closed = []
            for crop in crops:  # Such as those of FiveCrop.
                take_back(scene, crop)
                closed.append(self._close(scene, draws))
            return closed
        run(self._closing + self._erasers, scene, draws)
        if not isinstance(scene.result, Floats):
            return scene.result
        planes, dtype = scene.pixels().transpose(2, 0, 1), scene.result.dtype
        return AsTensor(planes, "bfloat16") if dtype == "bfloat16" else AsTensor(np.asarray(planes, dtype))

    def _split(self, scene: Scene, draws: Draws) -> list[object]:
        if scene.annotations:
            raise ServerError("has masks or boxes, which cannot follow several views. Remove Views.")
        if not scene.stretched:
            if scene.picture.resizing or isinstance(scene.picture.photo, Deferred):
                scene.show(scene.pixels())
            scene.picture = scene.picture._replace(photo=DecodedOnce(scene.picture.photo))
        views = []
        for view in self._views:
            views.append(view(replace(scene), draws[: view.draws]))
            draws = draws[view.draws :]
        return views
