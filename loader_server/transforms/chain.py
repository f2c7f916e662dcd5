"""A dataset's list of transforms, arranged for running."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.field import Annotation, Field, Opaque, Planes
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Pixels
from loader_server.sample.sample import Sample
from loader_server.transforms.containers import Views, count_draws, run, spliced
from loader_server.transforms.erase import RandomErasing
from loader_server.transforms.external import ExternalTransform, take_back
from loader_server.transforms.postprocessing import Postprocessing, Unchanged
from loader_server.transforms.transform import Conversion, Draws, Transform, check_channels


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


def is_built_in(transform: Transform) -> bool:
    """Whether it and all that it holds are this package's own."""
    return not isinstance(transform, ExternalTransform) and all(
        map(is_built_in, getattr(transform, "transforms", ()))
    )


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
        self._leading = tuple(takewhile(is_built_in, self._transforms))
        self._leading_draws, self._own_draws = count_draws(self._leading), count_draws(self._transforms)
        self.draws: int = self._own_draws + count_draws(self._erasers) + sum(v.draws for v in self._views)
        self.stackable = all(t.stackable for t in self._transforms) and not (self._views or self._erasers)

    def __call__(self, sample: Sample, draws: Draws, begun: bool = False) -> dict[str, object]:
        """What the trainer gets for each field. With views, that is a list for each image."""
        if begun:
            run(self._transforms[len(self._leading) :], sample, draws[self._leading_draws :])
        else:
            run(self._transforms, sample, draws)
        draws = draws[self._own_draws :]
        if self._views:
            return self._split(sample, draws)
        return {name: self._output(field, draws) for name, field in sample.fields.items()}

    def begin(self, sample: Sample, draws: Draws) -> None:
        """Run the leading transforms that are built in, and so have no effect but on the sample.

        To go on from there, call the chain with `begun`.
        """
        run(self._leading, sample, draws)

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

    def _output(self, field: Field, draws: Draws) -> object:
        if isinstance(field, LazyImage) and not field.is_float:
            return self._for_client(field, draws)
        if type(field) is Opaque and isinstance(field.value, list | tuple) and self._postprocessing:
            return [self._output(take_back(crop, field), draws) for crop in field.value]  # As FiveCrop's.
        if isinstance(field, LazyImage | Opaque):  # It is not uint8, so nothing can be left to the client.
            run(self._postprocessing + self._erasers, alone := Sample({"image": field}), draws)
            field = alone.fields["image"]
        return field.output()

    def _for_client(self, image: LazyImage, draws: Draws) -> Planes:
        pixels = image.pixels(planar=True)
        if self.finish:
            check_channels("Normalize", len(self.finish.scale), pixels.shape[2])
        if not self._erasers:
            return Planes(pixels, self.finish)
        rectangles = []
        for eraser in self._erasers:
            check_channels("RandomErasing", len(eraser.fill), pixels.shape[2])
            rectangles.append(eraser.rectangle(*image.size, draws[: eraser.draws]))
            draws = draws[eraser.draws :]
        return Planes(pixels, self.finish, np.array(rectangles, np.int32))

    def _split(self, sample: Sample, draws: Draws) -> dict[str, object]:
        if any(isinstance(field, Annotation) for field in sample.fields.values()):
            raise ServerError("has masks or boxes, which cannot follow several views. Remove Views.")
        sample.map_images(LazyImage.for_many_reads)
        views = []
        for view in self._views:
            views.append(view(Sample(dict(sample.fields)), draws[: view.draws]))
            draws = draws[view.draws :]
        return {
            name: [view[name] for view in views] if isinstance(field, LazyImage | Opaque) else views[0][name]
            for name, field in sample.fields.items()
        }
