"""How samples travel: runs of equally shaped samples, each with a layout that says how to rebuild one."""

from dataclasses import dataclass, field
from typing import Literal

Plain = None | bool | int | float | str | bytes

Dtype = Literal[
    "bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip

Wrapper = Literal["tv_tensor", "path", "enum"]
"""A branch that gives a type to its first child. Any other child says more about that type."""
Branch = Literal["tuple", "list", "dict", "namedtuple", "dataclass", "each", Wrapper]
Leaf = Literal["tensor", "ndarray", "number", "value"]

TV_TENSORS = {
    "Image": (),
    "Mask": (),
    "Video": (),
    "BoundingBoxes": ("format", "canvas_size", "clamping_mode"),
    "KeyPoints": ("canvas_size",),
}
"""The classes of `torchvision.tv_tensors`, each with its metadata."""

DEFAULT_FACTORIES: dict[type, str] = {
    kind: f"defaultdict({kind.__name__})" for kind in (bool, int, float, str, list, tuple, dict, set)
}
"""The name of a "dict" that is a `defaultdict`, by its factory."""


@dataclass(frozen=True, slots=True)
class Step:
    """One arithmetic operation on a float image."""

    operation: Literal["multiply", "divide", "add"]
    values: tuple[float, ...]
    """One for each channel, or one for all."""


@dataclass(frozen=True, slots=True)
class Finish:
    """The client's postprocessing of a tensor on the target device: `tensor.to(dtype) * scale + shift`."""

    dtype: Dtype
    scale: tuple[float, ...] = ()
    """One factor for each channel, or one for all. Empty, as `shift` then is, for a plain cast."""
    shift: tuple[float, ...] = ()
    erase: tuple[tuple[float, ...], ...] = ()
    """The fill of each erased rectangle, by channel. An empty fill stands for normal noise."""
    steps: tuple[Step, ...] = ()
    """If given, they replace `scale` and `shift`, from which they differ only in how they round."""


@dataclass(frozen=True, slots=True)
class Layout:
    """The shape of one sample: a tree whose leaves take a run's columns in depth-first order.

    A "value" leaf takes the next of `Run.values`, and any other leaf the next of `Run.arrays`. A tensor
    whose postprocessing erases has one child, the rectangles: int32 rows of (top, left, height, width, seed).
    "each" has one child, and asks for a list with an item for each sample instead of a stacked batch.
    """

    kind: Branch | Leaf
    children: tuple["Layout", ...] = ()
    keys: tuple[Plain, ...] = ()
    name: str = ""
    dtype: Dtype = "uint8"
    shape: tuple[int, ...] = ()
    finish: Finish | None = None


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive samples with one layout, stored by column."""

    count: int
    layout: bytes = b""
    """A packed `Layout`. It stays packed so that the server can pass it on unread."""
    arrays: list[memoryview] = field(default_factory=list)
    values: list[list[Plain]] = field(default_factory=list)
    bad: str = ""
    """If set, the run is one sample that cannot be loaded, for this reason, and that is to be replaced."""

    def cut(self, start: int, stop: int) -> "Run":
        """Samples `start` to `stop` of this run, without a copy."""
        count = self.count
        if stop - start == count:
            return self
        arrays = [array[len(array) // count * start : len(array) // count * stop] for array in self.arrays]
        return Run(stop - start, self.layout, arrays, [column[start:stop] for column in self.values])
