"""COCO's polygons and run lengths: packed small for the index, and drawn by pycocotools when asked for."""

import contextlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import cv2
import msgpack
import numpy as np

from loader_server.errors import BadSample
from loader_server.sample.field import check_same_size
from loader_server.sample.mask import Mask

_GRID = 5
"""pycocotools moves each corner to the nearest fifth of a pixel, so nothing finer is worth keeping."""
_FARTHEST = 1_000_000
"""Pixels. pycocotools needs memory for every point along an edge."""


def pack_outline(segmentation: Any) -> bytes:
    """Raises `ValueError`, `TypeError` or `KeyError` for what is neither polygons nor run lengths."""
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        counts = segmentation["counts"]
        if not isinstance(counts, str) and (sum(counts) != height * width or min(counts) < 0):
            raise ValueError(f"its run lengths do not add up to {width} x {height}")
        return bytes(msgpack.packb({"size": [height, width], "counts": counts}))
    if not segmentation:
        raise ValueError("it has no segmentation, which `masks: true` needs")
    polygons = []
    for polygon in segmentation if isinstance(segmentation[0], list) else [segmentation]:
        points = np.array(polygon, np.float64).reshape(-1, 2)
        if len(points) >= 3:  # Fewer enclose nothing.
            if not np.abs(points).max() < _FARTHEST:
                raise ValueError(f"its polygon has a corner over {_FARTHEST:,} pixels away")
            polygons.append(np.floor(points.ravel() * _GRID + 0.5).astype(int).tolist())
    return bytes(msgpack.packb(polygons))


def box_around(segmentation: Any, fewest_corners: int = 3) -> list[float] | None:
    """Left, top, width and height. None for an outline that has no area or cannot be read."""
    box = np.zeros(4)
    with contextlib.suppress(KeyError, TypeError, ValueError, IndexError):
        if not isinstance(segmentation, dict):
            polygons = segmentation if np.ndim(segmentation[0]) else [segmentation]
            shapes = (np.array(polygon, np.float64).reshape(-1, 2) for polygon in polygons)
            points = np.vstack([shape for shape in shapes if len(shape) >= fewest_corners])
            box = np.hstack([points.min(0), np.ptp(points, 0)])
        elif importlib.util.find_spec("pycocotools"):
            box = _rle().toBbox(_runs(msgpack.unpackb(pack_outline(segmentation))))
    return box.tolist() if np.isfinite(box).all() and box[2:].all() else None


def _rle() -> Any:
    from pycocotools import mask  # type: ignore[import-untyped]

    return mask


def _runs(outline: dict[str, Any]) -> Any:
    return outline if isinstance(outline["counts"], str) else _rle().frPyObjects(outline, *outline["size"])


def draw_outlines(outlines: Sequence[bytes], height: int, width: int, file: str) -> Mask:
    rle = _rle()
    planes = np.zeros((len(outlines), height, width), np.uint8)
    for plane, outline in zip(planes, map(msgpack.unpackb, outlines), strict=True):
        if isinstance(outline, dict):
            check_same_size((height, width), tuple(outline["size"]), f"a mask of it in {file} is")
            runs = _runs(outline)
        elif outline:
            polygons = [[x / _GRID for x in polygon] for polygon in outline]
            runs = rle.merge(rle.frPyObjects(polygons, height, width))
        else:
            continue
        try:
            by_column = rle.decode(runs).T
        except ValueError:
            raise BadSample(f"has damaged run lengths in {file}") from None
        cv2.transpose(by_column, plane)  # NumPy takes many times as long.
    return Mask(planes)
