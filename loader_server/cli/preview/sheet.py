"""Draws samples side by side, each with its masks, boxes, keypoints, label and name."""

import colorsys
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from loader_server.cli.preview.parts import Parts
from loader_server.sample.reader import Pixels

_SMALLEST, _LARGEST = 128, 320
_MOST_PIXELS = 40_000_000
_WIDTH = 1100
_GAP, _SEAM, _TAG, _LINE, _TITLE = 10, 2, 14, 16, 34
_INK, _FAINT, _PAPER = "#111111", "#5f6670", "white"
_DOT = 3
_MOST_LINES = 4
_IGNORED = 255
_GOLDEN = (5**0.5 - 1) / 2


class Card(NamedTuple):
    parts: Parts
    label: str
    name: str


def draw_sheet(title: str, cards: Sequence[Card], classes: Sequence[str]) -> Image.Image:
    views = max(len(card.parts.images) for card in cards)
    shapes = [image.shape[:2] for card in cards for image in card.parts.images]
    longest = max(map(max, shapes))
    side = min(max(longest, _SMALLEST), _LARGEST, math.isqrt(_MOST_PIXELS // (len(cards) * views)))
    high = max(1, round(side * max(height / max(height, width) for height, width in shapes)))
    heading, font = ImageFont.load_default(15), ImageFont.load_default(12)
    room = views * (side + _SEAM) - _SEAM
    labels = [_wrapped(card.label, font, room) for card in cards]
    across, down = room + _GAP, high + (max(map(len, labels)) + 1) * _LINE + 4 + _GAP
    rows = math.ceil(len(cards) / max(_WIDTH // across, math.ceil((len(cards) * down / across) ** 0.5)))
    columns = math.ceil(len(cards) / rows)
    width = max(columns * across + _GAP, int(heading.getlength(title)) + 2 * _GAP)
    sheet = Image.new("RGB", (width, _TITLE + rows * down), _PAPER)
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, 8), title, _INK, heading)
    for number, card in enumerate(cards):
        x, y = _GAP + number % columns * across, _TITLE + number // columns * down
        for view, pixels in enumerate(card.parts.images):
            scale = side / max(max(image.shape[:2]) for image in card.parts.images)  # Small views stay small.
            tile = _tile(pixels, card.parts if view == 0 else Parts(), scale, classes)
            sheet.paste(tile, (x + view * (side + _SEAM), y + high - tile.height))
        lines = [*labels[number], _fitted(card.name, font, room, keep_end=True)]
        for row, line in enumerate(lines):
            draw.text((x, y + high + 3 + row * _LINE), line, _INK if row < len(lines) - 1 else _FAINT, font)
    return sheet


def caption(parts: Parts, classes: Sequence[str]) -> str:
    if parts.mask is not None:
        return "mask: " + ", ".join(class_name(int(each), classes) for each in np.unique(parts.mask).tolist())
    if parts.boxes is not None:
        boxes = "1 box" if len(parts.boxes) == 1 else f"{len(parts.boxes)} boxes"
        points = sum(point[2] > 0 for points in parts.keypoints for point in points)
        return f"{boxes}, {points} keypoint{'s' * (points != 1)}" if points else boxes
    target = parts.target
    if isinstance(target, int):
        return class_name(target, classes)
    if isinstance(target, list) and len(target) == len(classes) and set(target) <= {0, 1}:
        return ", ".join(name for name, present in zip(classes, target, strict=True) if present)
    return "" if target is None else " ".join(str(target)[:200].split())


def class_name(label: int, classes: Sequence[str]) -> str:
    return classes[label] if 0 <= label < len(classes) else str(label)


def colour(label: int) -> tuple[int, ...]:
    """Neighbouring labels get far-apart hues."""
    parts = (1, 1, 1) if label == _IGNORED else colorsys.hsv_to_rgb(label * _GOLDEN % 1, 0.65, 1)
    return tuple(round(255 * part) for part in parts)


def _tile(pixels: Pixels, parts: Parts, scale: float, classes: Sequence[str]) -> Image.Image:
    height, width = pixels.shape[:2]
    size = max(1, round(width * scale)), max(1, round(height * scale))
    resampling = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS
    tile = Image.fromarray(pixels).resize(size, resampling)
    boxes = parts.boxes or ()
    labels = parts.labels or range(max(len(boxes), len(parts.instances)))
    if parts.mask is not None:
        for label in np.unique(parts.mask[parts.mask != 0]).tolist():
            _tint(tile, parts.mask == label, label)
    for instance, label in zip(parts.instances, labels, strict=False):
        _tint(tile, instance != 0, label)
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(11)
    corners = {}
    for box, label in sorted(zip(boxes, labels, strict=False), key=lambda pair: pair[0][2] - pair[0][0]):
        (left, right), (top, bottom) = (sorted(edge * scale for edge in box[axis::2]) for axis in (0, 1))
        draw.rectangle((left, top, right, bottom), outline=colour(label), width=2)
        corners[label] = left, top
    # Only the widest box of a class is named, since tags would hide a crowd. The others have its colour.
    for label, (left, top) in corners.items() if parts.labels else ():
        text = " ".join(class_name(label, classes)[:40].split())
        length = font.getlength(text) + 5
        left, top = max(0, min(left, tile.width - length)), max(0, top - _TAG)
        draw.rectangle((left, top, left + length, top + _TAG), colour(label))
        draw.text((left + 3, top), text, _INK, font)
    for points in parts.keypoints:
        _dots(draw, points, scale)
    return tile


def _dots(draw: ImageDraw.ImageDraw, points: Sequence[Sequence[float]], scale: float) -> None:
    """Each keypoint has the colour of its number, so that a swap of sides shows. A hidden one is a ring."""
    for number, (x, y, visibility) in enumerate(points):
        if visibility > 0:
            square = x * scale - _DOT, y * scale - _DOT, x * scale + _DOT, y * scale + _DOT
            inside, edge = (_INK, colour(number)) if visibility == 1 else (colour(number), _INK)
            draw.ellipse(square, inside, edge)


def _tint(tile: Image.Image, where: NDArray[Any], label: int) -> None:
    half = Image.fromarray(where.astype(np.uint8) * 128).resize(tile.size, Image.Resampling.NEAREST)
    tile.paste(colour(int(label)), mask=half)


def _wrapped(text: str, font: Any, width: int) -> list[str]:
    """Pillow's own font has no accented letters, so they lose their accents."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    first, *words = text.split() or [""]
    lines = [first]
    for word in words:
        if len(lines) == _MOST_LINES or font.getlength(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return [_fitted(line, font, width, keep_end=False) for line in lines]


def _fitted(text: str, font: Any, width: int, keep_end: bool) -> str:
    whole = " ".join(text.split())
    kept = whole[-width:] if keep_end else whole[:width]
    while True:
        shown = whole if kept == whole else f"...{kept}" if keep_end else f"{kept}..."
        if not kept or font.getlength(shown) <= width:
            return shown
        kept = kept[1:] if keep_end else kept[:-1]
