"""The examples in CONTRIBUTING.md work once they are added as it says."""

import re
import sys
import typing

import numpy as np
import pytest
from PIL import Image

from loader_server.sample.sample import Sample
from loader_server.sources import table as sources
from loader_server.sources.files import FileSource
from loader_server.transforms.table import TRANSFORMS
from tests.kit import ROOT, InProcess, folder_dataset

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)


@pytest.fixture
def example(tmp_path, monkeypatch):
    (tmp_path / "contributed.py").write_text("\n".join(EXAMPLES))
    monkeypatch.syspath_prepend(tmp_path)
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[18:22, 31:35] = 255
    Image.fromarray(pixels).save(tmp_path / "dot.png")
    yield __import__("contributed")
    del sys.modules["contributed"]


def test_a_new_transform(example, tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSFORMS, "RandomInvert", example.RandomInvert)
    [image] = InProcess(folder_dataset(tmp_path, [{"RandomInvert": 1}])).samples()
    assert (image[0, 0, 0], image[0, 20, 33]) == (255, 0)


def test_a_new_source(example, tmp_path, monkeypatch):
    union, discriminator = typing.get_args(sources.AnySource)
    monkeypatch.setattr(sources, "AnySource", typing.Annotated[union | example.ListSpec, discriminator])
    (tmp_path / "names.txt").write_text("dot.png\ndot.png\n")
    served = InProcess({"source": {"type": "list", "path": tmp_path / "names.txt"}}, 10**6)
    assert [image.shape for image in served.samples()] == [(3, 40, 60)] * 2
    assert served.registry.counts.misses == 1


def test_a_new_type_of_field(example, tmp_path, monkeypatch):
    def read(self, key, decode):
        image = decode(key.index, self.read_bytes)
        return Sample({"image": image, "dot": example.Point(33, 20, *image.size)})

    monkeypatch.setattr(FileSource, "read", read)
    monkeypatch.setattr(FileSource, "field_names", ("image", "dot"))
    moves = [{"Resize": 80}, {"RandomCrop": {"size": [78, 110], "padding": 3}}, "RandomHorizontalFlip"]
    served = InProcess(folder_dataset(tmp_path, [*moves, {"RandomRotation": 20}]), 10**6)
    for epoch in range(5):
        [(image, point)] = served.samples(epoch=epoch)
        assert np.allclose(np.argwhere(image[0].numpy() > 127).mean(0)[::-1] + 0.5, point, atol=1)
    assert served.registry.counts.misses == 1
