"""A dataset's list of transforms, arranged for running."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.floats import Floats
from loader_server.sample.outputs import AsTensor, Planes
from loader_server.sample.reader import DecodedOnce, Pixels
from loader_server.sample.sample import Deferred, Sample
from loader_server.transforms.containers import spliced
from loader_server.transforms.conversion import Conversion, check_channels
from loader_server.transforms.erase import RandomErasing
from loader_server.transforms.exchange import take_back
from loader_server.transforms.nesting import count_draws, run
from loader_server.transforms.postprocessing import Postprocessing, Unchanged
from loader_server.transforms.transform import Draws, Transform
from loader_server.transforms.views import Views


def split_prefix(transforms: Sequence[Transform]) -> tuple[tuple[Transform, ...], tuple[Transform, ...]]:
    """The transforms before the first random one, whose result can be cached, and the rest."""
    transforms = _plain(transforms)
    prefix = list(takewhile(lambda s: not (s.draws or _makes_floats(s) or isinstance(s, Views)), transforms))
    while prefix and isinstance(prefix[-1], Postprocessing):  # Or a random crop would follow a whole decode.
        prefix.pop()
    return tuple(prefix), tuple(transforms[len(prefix) :])


def _plain(transforms: Sequence[Transform]) -> list[Transform]:
    return [transform for transform in spliced(transforms) if not isinstance(transform, Unchanged)]


def _makes_floats(transform: Transform) -> bool:
    return isinstance(transform, Postprocessing) and transform.makes_floats


class Chain:
    """Transforms for the worker, then either views with chains of their own, or what is left to the client.

    The transforms that make floats wait for the end of the list, unless a transform after them needs the floats.
    """

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self._transforms: tuple[Transform, ...] = ()
        self._views: list[Chain] = []
        self._postprocessing: tuple[Transform, ...] = ()
        self._erasers: tuple[RandomErasing, ...] = ()
        transforms, conversion = _plain(transforms), Conversion()
        for number, transform in enumerate(transforms):
            rest = transforms[number + 1 :]
            if isinstance(transform, Postprocessing) and transform.makes_floats:
                self._postprocessing += (transform,)
                conversion = transform.convert(conversion)
            elif isinstance(transform, Views):
                self._views = [
                    Chain([*self._postprocessing, *branch, *rest]) for branch in transform.branches
                ]
                break
            elif not self._postprocessing:
                self._transforms += (transform,)
            elif isinstance(transform, RandomErasing) and all(
                isinstance(later, RandomErasing) for later in rest
            ):
                self._erasers += (transform,)
            elif transform.commutes(conversion):
                self._transforms += (transform,)
            else:
                self._transforms += (*self._postprocessing, transform)
                self._postprocessing, conversion = (), Conversion()
        self.finish = conversion.finish(tuple(eraser.fill for eraser in self._erasers))
        self._own_draws = count_draws(self._transforms)
        self.draws: int = self._own_draws + count_draws(self._erasers) + sum(v.draws for v in self._views)

    def __call__(self, sample: Sample, draws: Draws) -> object:
        """The finished image, or a list of views."""
        run(self._transforms, sample, draws)
        return (self._split if self._views else self._close)(sample, draws[self._own_draws :])

    @property
    def stackable(self) -> bool:
        whole = all(type(transform).on_stack is not Transform.on_stack for transform in self._transforms)
        return whole and not self._views and not self._erasers

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels | None:
        """Run a `stackable` chain on images of one size, which it may overwrite."""
        if self.finish and len(self.finish.scale) > images.shape[3]:
            return None
        for transform in self._transforms:
            result = transform.on_stack(images, draws[:, : transform.draws])
            if result is None:
                return None
            images, draws = result, draws[:, transform.draws :]
        return images

    def _close(self, sample: Sample, draws: Draws) -> object:
        if sample.result is not None:
            return self._close_here(sample, draws)
        pixels = sample.pixels()
        if self.finish:
            check_channels("Normalize", len(self.finish.scale), pixels.shape[2])
        if not self._erasers:
            return Planes(pixels, self.finish)
        rectangles = []
        for eraser in self._erasers:
            check_channels("RandomErasing", len(eraser.fill), pixels.shape[2])
            rectangles.append(eraser.rectangle(*sample.size, draws[: eraser.draws]))
            draws = draws[eraser.draws :]
        return Planes(pixels, self.finish, np.array(rectangles, np.int32))

    def _close_here(self, sample: Sample, draws: Draws) -> object:
        """For what is not uint8, and so cannot be left to the client."""
        if not sample.is_image and isinstance(crops := sample.result, list | tuple) and self._postprocessing:
            closed = []
            for crop in crops:  # Such as those of FiveCrop.
                take_back(sample, crop)
                closed.append(self._close(sample, draws))
            return closed
        run(self._postprocessing + self._erasers, sample, draws)
        if not isinstance(sample.result, Floats):
            return sample.result
        planes, dtype = sample.pixels().transpose(2, 0, 1), sample.result.dtype
        return AsTensor(planes, "bfloat16") if dtype == "bfloat16" else AsTensor(np.asarray(planes, dtype))

    def _split(self, sample: Sample, draws: Draws) -> list[object]:
        if sample.annotations:
            raise ServerError("has masks or boxes, which cannot follow several views. Remove Views.")
        if not sample.stretched:
            if sample.picture.resizing or isinstance(sample.picture.image_reader, Deferred):
                sample.show(sample.pixels())
            sample.picture = sample.picture._replace(image_reader=DecodedOnce(sample.picture.image_reader))
        views = []
        for view in self._views:
            views.append(view(replace(sample), draws[: view.draws]))
            draws = draws[view.draws :]
        return views
