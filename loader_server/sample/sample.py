"""One sample on its way from a source, through the transforms, to the trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.field import Colour, Field, Sides
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Pixels, Region
from loader_server.sample.resample import Filter
from loader_server.sample.warp import Matrix, WarpFilter

F = TypeVar("F", bound=Field)


@dataclass(slots=True)
class Sample:
    """Named fields. Geometry goes through these methods, which move all of them alike."""

    fields: dict[str, Field]

    def of_type(self, kind: type[F]) -> dict[str, F]:
        return {name: field for name, field in self.fields.items() if isinstance(field, kind)}

    @property
    def image(self) -> LazyImage:
        """The first. All have its size."""
        for field in self.fields.values():
            if isinstance(field, LazyImage):
                return field
        raise ServerError("has no image for its transforms.")

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    def map_images(self, change: Callable[[LazyImage], Field]) -> None:
        self.fields = {name: change(f) if isinstance(f, LazyImage) else f for name, f in self.fields.items()}

    def map_pixels(self, change: Callable[[Pixels], NDArray[Any]]) -> None:
        """`change` must not write to the pixels that it gets: they may be a view of the cache."""
        self.map_images(lambda image: image.with_pixels(change(image.pixels())))

    def crop(self, region: Region) -> None:
        self._move(lambda field: field.crop(region))

    def resize(self, height: int, width: int, kind: Filter, antialias: bool = True) -> None:
        self._move(lambda field: field.resize(height, width, kind, antialias))

    def flip(self, horizontal: bool) -> None:
        self._move(lambda field: field.flip(horizontal))

    def warp(self, matrix: Matrix, height: int, width: int, kind: WarpFilter, fill: Colour) -> None:
        self._move(lambda field: field.warp(matrix, height, width, kind, fill))

    def pad(self, sides: Sides, fill: Colour = (0,), mode: str = "constant") -> None:
        """A negative side crops."""
        if min(sides) < 0:
            left, top, right, bottom = (max(0, -side) for side in sides)
            height, width = self.size
            if height <= top + bottom or width <= left + right:
                raise ServerError(f"is {width} x {height}, and negative padding leaves nothing of it.")
            self.crop((top, left, height - top - bottom, width - left - right))
            sides = sides[0] + left, sides[1] + top, sides[2] + right, sides[3] + bottom
        if any(sides):
            self._move(lambda field: field.pad(sides, mode, fill))

    def _move(self, move: Callable[[Field], Field]) -> None:
        fields = self.fields
        for name in fields:
            fields[name] = move(fields[name])
