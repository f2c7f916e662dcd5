"""Draws a dataset, so that the demo downloads nothing."""

import colorsys
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

_OUTLINES = {
    "circle": [1.0] * 40,
    "square": [1.15] * 4,
    "star": [1.2, 0.5] * 5,
    "triangle": [1.25] * 3,
}
"""The distances of a shape's corners from its centre."""
_SPECKS = 30


def draw_shapes(root: Path, count: int) -> None:
    """Write `count` JPEGs into a folder for each shape. They are the same every time."""
    for number in range(count):
        name = list(_OUTLINES)[number % len(_OUTLINES)]
        (root / name).mkdir(parents=True, exist_ok=True)
        _draw(_OUTLINES[name], random.Random(number)).save(root / name / f"{number:04}.jpg", quality=90)


def _draw(outline: list[float], rng: random.Random) -> Image.Image:
    def colour(darkest: float, brightest: float) -> tuple[int, ...]:
        parts = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.2, 0.6), rng.uniform(darkest, brightest))
        return tuple(round(255 * part) for part in parts)

    width, height = rng.randint(200, 280), rng.randint(180, 220)
    image = Image.new("RGB", (width, height), colour(0.15, 0.35))
    draw = ImageDraw.Draw(image)
    for _ in range(_SPECKS):
        draw.circle((rng.uniform(0, width), rng.uniform(0, height)), rng.uniform(2, 9), colour(0.2, 0.5))
    x, y = width * rng.uniform(0.42, 0.58), height * rng.uniform(0.42, 0.58)
    radius, turn = height * rng.uniform(0.22, 0.32), rng.uniform(0, math.tau)
    corners = [(radius * reach, turn + math.tau * n / len(outline)) for n, reach in enumerate(outline)]
    points = [(x + r * math.cos(angle), y + r * math.sin(angle)) for r, angle in corners]
    draw.polygon(points, colour(0.85, 1))
    return image
