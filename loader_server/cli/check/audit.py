"""Reads every sample of a dataset, more strictly than a server does, and counts what it finds."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loader_server.cli.parallel_map import ParallelMap
from loader_server.config.model import Settings
from loader_server.decode import libjpeg
from loader_server.decode.jpeg import Jpeg
from loader_server.errors import BadSample
from loader_server.pipeline.flatten import TreeSpec
from loader_server.pipeline.images import ImagePipeline
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.registry import Dataset
from loader_server.pipeline.results import Failure
from loader_server.sample.outputs import Planes, Stacked

Shape = tuple[int, ...]


class Facts(NamedTuple):
    stored: tuple[int, int] | None
    """The upright image's width and height, if the server decodes it."""
    made: Shape | None
    """The shape of the finished sample's first array, if batches stack it."""


@dataclass
class Findings:
    bad: dict[int, str] = field(default_factory=dict)
    stored: Counter[tuple[int, int]] = field(default_factory=Counter)
    made: Counter[Shape] = field(default_factory=Counter)


class Audit:
    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self._source, self._map = dataset.source, ParallelMap(dataset, settings, self._visit)
        self._maker = maker = dataset.makers[""]
        if isinstance(maker, ImagePipeline):  # The files are under test, so the tile store must not stand in.
            self._maker = dataclasses.replace(maker, reader=dataclasses.replace(maker.reader, store=None))

    def run(self, advance: Callable[[], None]) -> Findings:
        findings = Findings()
        with closing(self._map.run()) as results:
            for index, result in results:
                if isinstance(result, Facts):
                    findings.stored.update([result.stored] if result.stored else [])
                    findings.made.update([] if result.made is None else [result.made])
                else:
                    findings.bad[index] = result.message
                advance()
        return findings

    def class_counts(self) -> dict[str, int]:
        """Empty unless each sample has one class."""
        classes, target = self._source.classes, self._source.fields().get("targets")
        if not classes or target is None or not isinstance(target(0), int):
            return {}
        counts = Counter(map(target, range(self._source.size)))
        return {name: counts[label] for label, name in enumerate(classes)}

    def _visit(self, index: int) -> Facts | Failure:
        stored = None
        if isinstance(self._maker, ImagePipeline):
            if isinstance(result := self._maker.attempt(self._decode, index), Failure):
                return result
            stored = result
        made = self._maker.make(Keys(0, 0, np.array([index]), np.array([index])))
        assert not isinstance(made, Stacked)  # That takes a memory cache.
        [sample] = made
        if isinstance(sample, Failure):
            return sample
        if not sample.arrays or _is_listed(sample.tree_spec):
            return Facts(stored, None)
        first = sample.arrays[0]
        return Facts(stored, (first.pixels.transpose(2, 0, 1) if isinstance(first, Planes) else first).shape)

    def _decode(self, index: int) -> tuple[int, int]:
        assert isinstance(self._maker, ImagePipeline)
        image_reader = self._maker.reader.from_source(index)
        if isinstance(image_reader, Jpeg):  # Other formats are decoded whole as they are opened.
            image_reader.decode_with_pillow(1)
            if libjpeg.AVAILABLE and not libjpeg.is_clean(image_reader.data):
                raise BadSample("is damaged: it decodes, but with warnings, so parts of it may be wrong")
        return image_reader.width, image_reader.height


def _is_listed(outline: TreeSpec) -> bool:
    """Whether a sample's first part is batched as a list, as detection models take their images."""
    kind, children, *_ = outline
    return kind == "each" or (bool(children) and _is_listed(children[0]))
