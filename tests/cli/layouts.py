"""Writes small data sets with masks or boxes. Each image has a white rectangle on black."""

import json
from pathlib import Path

from PIL import Image
from ruamel.yaml import YAML

from tests.kit import InProcess

BOX = (40, 50, 100, 110)


def sample(path, mode="RGB", ink="white"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new(mode, (160, 160))
    image.paste(ink, BOX)
    image.save(path)


def masked(images, masks, count=3, suffix="", ink=1):
    for number in range(count):
        sample(images / f"{number}.jpg")
        sample(masks / f"{number}{suffix}.png", "L", ink)


def boxed(images, annotations, count=3):
    for number in range(count):
        sample(images / f"{number}.jpg")
    box = {"category_id": 7, "bbox": [40, 50, 60, 60], "area": 3600, "iscrowd": 0}
    document = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 160, "height": 160} for n in range(count)],
        "annotations": [{"id": n, "image_id": n, **box} for n in range(count)],
        "categories": [{"id": 7, "name": "block"}],
    }
    annotations.parent.mkdir(parents=True, exist_ok=True)
    annotations.write_text(json.dumps(document))


def opened(**changes):
    """Each dataset of the data.yaml in the current folder, with these keys replaced."""
    sections = YAML(typ="safe").load(Path("data.yaml"))["datasets"]
    sections = {name: section | changes for name, section in sections.items()}
    data = InProcess(next(iter(sections.values())), more=sections)
    for name in sections:
        data.dataset = data.registry.dataset(name)
        data.source = data.dataset.source
        yield name, data
