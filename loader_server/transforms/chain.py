"""A dataset's list of transforms, arranged for running."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from loader_server.decode.photo import DecodedOnce, Pixels
from loader_server.errors import ServerError
from loader_server.pipeline.leaves import Finished
from loader_server.transforms.closing import Closing, Conversion
from loader_server.transforms.erase import RandomErasing
from loader_server.transforms.nesting import count_draws, run
from loader_server.transforms.scene import Scene
from loader_server.transforms.step import Draws, Step
from loader_server.transforms.views import Views


def split_lead(steps: Sequence[Step]) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    """The steps before the first random one, whose result can be cached, and the rest."""
    lead = tuple(takewhile(lambda step: not step.draws and not isinstance(step, Closing | Views), steps))
    return lead, tuple(steps[len(lead) :])


class Chain:
    """Steps on uint8, then either views with chains of their own, or what is left to the client."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps: tuple[Step, ...] = ()
        self._views: list[Chain] = []
        self._erasers: tuple[RandomErasing, ...] = ()
        conversion = Conversion()
        for number, step in enumerate(steps):
            floats = conversion.dtype != "uint8"
            if isinstance(step, Closing) and not self._erasers:
                conversion = step.convert(conversion)
            elif isinstance(step, RandomErasing) and floats:
                self._erasers += (step,)
            elif floats:
                raise ServerError(f"{type(step).__name__} comes after the pixels became floats. Move it up.")
            elif isinstance(step, Views):
                self._views = [Chain([*branch, *steps[number + 1 :]]) for branch in step.branches]
                break
            else:
                self._steps += (step,)
        self.finish = conversion.finish(tuple(eraser.fill for eraser in self._erasers))
        self._own_draws = count_draws(self._steps)
        self.draws: int = self._own_draws + count_draws(self._erasers) + sum(v.draws for v in self._views)

    @property
    def has_views(self) -> bool:
        return bool(self._views)

    def __call__(self, scene: Scene, draws: Draws) -> object:
        """The finished image, or a list of views."""
        run(self._steps, scene, draws)
        start = self._own_draws
        if self._views:
            return self._split(scene, draws[start:])
        if scene.result is not None:
            return scene.result
        pixels = scene.pixels()
        if self.finish and len(self.finish.scale) > pixels.shape[2]:
            raise ServerError(
                "has one channel at Normalize, which was given three. Give it one mean and std."
            )
        if not self._erasers:
            return Finished(pixels, self.finish)
        rectangles = []
        for eraser in self._erasers:
            rectangles.append(eraser.rectangle(*scene.size, draws[start : start + eraser.draws]))
            start += eraser.draws
        return Finished(pixels, self.finish, np.array(rectangles, np.int32))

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

    def _split(self, scene: Scene, draws: Draws) -> list[object]:
        if scene.picture.resizing:
            scene.show(scene.pixels())
        picture = scene.picture._replace(photo=DecodedOnce(scene.picture.photo))
        views = []
        for view in self._views:
            views.append(view(Scene(picture), draws[: view.draws]))
            draws = draws[view.draws :]
        if scene.annotations:
            raise ServerError("has masks or boxes, which cannot follow several views. Remove Views.")
        return views
