"""What the transforms that make floats do to a pixel, in one formula."""

from dataclasses import dataclass

from loader_protocol.samples import Dtype, Finish
from loader_server.errors import ServerError

UNIT = (1 / 255,)


@dataclass(frozen=True)
class Conversion:
    """`value * scale + shift`, as `dtype`."""

    dtype: Dtype = "uint8"
    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)
    normalized: bool = False

    @property
    def is_unit(self) -> bool:
        """Whether black becomes 0 and white 1."""
        return self.scale == UNIT and not self.normalized

    def finish(self, erase: tuple[tuple[float, ...], ...] = ()) -> Finish | None:
        return None if self.dtype == "uint8" else Finish(self.dtype, self.scale, self.shift, erase)


def check_channels(transform: str, given: int, channels: int) -> None:
    if given > channels:
        raise ServerError(f"has one channel at {transform}, which was given three values. Give it one.")
