"""Reads every sample of a dataset, more strictly than a server does, and counts what it finds."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loader_server.decode import libjpeg
from loader_server.decode.jpeg import Jpeg
from loader_server.errors import BadSample
from loader_server.pipeline.decoder import Decoder
from loader_server.pipeline.flatten import Stacked, TreeSpec
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.pipeline import Pipeline
from loader_server.pipeline.results import Failure
from loader_server.sample.field import Planes
from loader_server.sample.reader import ImageReader
from loader_server.workers.executor import Executor

Shape = tuple[int, ...]


class Facts(NamedTuple):
    stored: tuple[int, int] | None
    """The upright image's width and height, if the server decodes it."""
    transformed: Shape | None
    """The shape of the finished sample's first array, if batches stack it."""


@dataclass
class Findings:
    bad: dict[int, str] = field(default_factory=dict)
    stored: Counter[tuple[int, int]] = field(default_factory=Counter)
    transformed: Counter[Shape] = field(default_factory=Counter)


def audit(executor: Executor, name: str, advance: Callable[[], None]) -> Findings:
    findings = Findings()
    for index, result in executor.map(name, _visit):
        if isinstance(result, Facts):
            findings.stored.update([result.stored] if result.stored else [])
            findings.transformed.update([] if result.transformed is None else [result.transformed])
        else:
            findings.bad[index] = result.message
        advance()
    return findings


def class_counts(dataset: Pipeline) -> dict[str, int]:
    """Empty unless each sample has one class."""
    classes, target = dataset.source.classes, dataset.source.lists().get("targets")
    if not classes or target is None or not isinstance(target(0), int):
        return {}
    counts = Counter(map(target, range(dataset.source.size)))
    return {name: counts[label] for label, name in enumerate(classes)}


def omissions(dataset: Pipeline) -> list[str]:
    return dataset.source.omissions()


class _StrictDecoder(Decoder):
    size: tuple[int, int] | None = None

    def open(self, data: bytes) -> ImageReader:
        reader = super().open(data)
        if isinstance(reader, Jpeg):  # Other formats are decoded whole as they are opened.
            reader.decode_with_pillow(1)
            if libjpeg.AVAILABLE and not libjpeg.is_clean(reader.data):
                raise BadSample("is damaged: it decodes, but with warnings, so parts of it may be wrong")
        self.size = reader.width, reader.height
        return reader


def _visit(dataset: Pipeline, index: int) -> Facts | Failure:
    dataset.decoder = decoder = _StrictDecoder(
        dataset.source, dataset.decoder.options, dataset.decoder.counts
    )
    samples = dataset.compute(Keys(0, 0, np.array([index]), np.array([index])), downloading=True).samples
    assert not isinstance(samples, Stacked)  # That takes a memory cache.
    [sample] = samples
    stored = decoder.size
    if isinstance(sample, Failure):
        return sample
    if not sample.arrays or _is_listed(sample.tree_spec):
        return Facts(stored, None)
    first = sample.arrays[0]
    return Facts(stored, (first.pixels.transpose(2, 0, 1) if isinstance(first, Planes) else first).shape)


def _is_listed(tree_spec: TreeSpec) -> bool:
    """Whether a sample's first part is batched as a list, as detection models take their images."""
    kind, children, *_ = tree_spec
    return kind == "each" or (bool(children) and _is_listed(children[0]))
