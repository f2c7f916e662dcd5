"""Pillow's `resize`, from the cache where it is the same in every epoch, and otherwise by the SIMD resizer."""

from collections import defaultdict, deque
from typing import Any

import PIL
from PIL import Image

from loader_server.intercept.cached import CachedImage, step_key
from loader_server.intercept.image import Pending, blank, derived, loaded, to_buffer, to_pixels
from loader_server.intercept.patching import Function
from loader_server.intercept.session import current, sped_up
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded, Pixels
from loader_server.sample.resample import Axis, Filter, has_simd, resample

_SIMD: dict[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
_HAS_SIMD = has_simd()
_FILTERS = frozenset(map(int, Image.Resampling))
_ORDERS_PASSES_BY_SHAPE = int(PIL.__version__.partition(".")[0]) >= 13
_THINNEST = 100
"""Beyond this ratio of its sides, the order of Pillow's passes depends on its version in further ways."""
_MOST_GROWTH = 2
"""A result with more pixels than this many times its source's is not worth its room in the cache."""
_FEW = 4
_recent: defaultdict[str, deque[tuple[int, int, float]]] = defaultdict(lambda: deque(maxlen=32))


def resize(
    original: Function, image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Image.Image | None:
    """None leaves it to Pillow. The bytes depend on neither the cache nor whether the image is lazy."""
    method = Image.Resampling.BICUBIC if resample is None else resample
    plain = type(size) in (tuple, list) and tuple(map(type, size)) == (int, int) and min(size) > 0
    if not (
        plain and isinstance(method, int) and method in _FILTERS and box is None and reducing_gap is None
    ):
        return None
    (width, height), (columns, rows), mode = size, image.size, image.mode
    if (width, height) == (columns, rows) or not (columns and rows):
        return None
    fast = current.optimize == "auto" and mode in ("RGB", "L") and rows <= _THINNEST * columns
    kind = _SIMD.get(method) if fast and _HAS_SIMD else None
    if not (pending := loaded(image)):
        if not kind:
            return None
        pending = Pending(LazyImage.of(Decoded(to_pixels(image))), blank(mode))

    def compute(lazy: LazyImage) -> Pixels:
        if kind:
            return _in_pillows_order(lazy.pixels(), height, width, kind)
        return to_pixels(original(Image.Image()._new(to_buffer(lazy.pixels(), pending.blank)), size, method))

    if kind:
        sped_up["Image.resize"] += 1
    if pending.key and _is_fixed(mode, rows, columns, height, width):
        key = step_key(pending.key, (width, height, kind or int(method)))
        spent = pending.source.seconds if pending.source else 0.0
        kept = CachedImage(key, height, width, lambda: Decoded(pending.use(compute, keep=False)), spent)
        return derived(image, Pending(LazyImage.of(kept), pending.blank, kept, key))
    return derived(image, Pending(LazyImage.of(Decoded(pending.use(compute))), pending.blank))


def _is_fixed(mode: str, rows: int, columns: int, height: int, width: int) -> bool:
    """Whether recent resizes have had only a few shorter sides, longer sides or scales: random ones have many."""
    recent = _recent[mode]
    recent.append((min(height, width), max(height, width), round(height / rows + width / columns, 1)))
    shorter, longer, scales = map(len, map(set, zip(*recent, strict=True)))
    return (min(shorter, longer) <= _FEW or scales == 1) and height * width <= _MOST_GROWTH * rows * columns


def _in_pillows_order(pixels: Pixels, height: int, width: int, kind: Filter) -> Pixels:
    """The order of the two passes matters to filters that overshoot, since each pass clips."""
    rows, columns, _ = pixels.shape
    rows_first = _ORDERS_PASSES_BY_SHAPE and rows - height > max(0, 2 * (columns - width))
    return resample(
        pixels, Axis(height), Axis(width), kind, columns_first=kind != "bilinear" and not rows_first
    )
