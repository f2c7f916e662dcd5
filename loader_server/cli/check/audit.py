"""Reads every sample of a dataset, more strictly than a server does, and counts what it finds."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import xxhash

from loader_server.cli.check.annotations import Tally, tallies
from loader_server.decode import libjpeg
from loader_server.decode.formats import Converted, open_sized
from loader_server.decode.jpeg import Jpeg
from loader_server.decode.tones import is_faint
from loader_server.decode.whole import decoding
from loader_server.errors import BadSample
from loader_server.pipeline.decoder import Decoder
from loader_server.pipeline.flatten import Stacked, TreeSpec
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.pipeline import Pipeline
from loader_server.pipeline.results import Failure
from loader_server.sample.field import Planes
from loader_server.sample.reader import SHRINKS, ImageReader
from loader_server.sources.fields.columns import MultiHot
from loader_server.sources.fields.source import FieldsSource
from loader_server.sources.storage.urls import redact
from loader_server.workers.executor import Executor

Shape = tuple[int, ...]


@dataclass
class Facts:
    stored: tuple[int, int] | None = None
    """The upright image's width and height, if the server decodes it."""
    transformed: Shape | None = None
    """The shape of the finished sample's first array, if batches stack it."""
    hash: int = 0
    """Of the first image's file."""
    dull: int = 0
    """How many of its deep images have little contrast left."""
    animations: int = 0
    tallies: dict[str, Tally] = field(default_factory=dict)


class Findings:
    def __init__(self, size: int) -> None:
        self.size, self.dull, self.animations = size, 0, 0
        self.bad: dict[int, str] = {}
        self.stored: Counter[tuple[int, int]] = Counter()
        self.transformed: Counter[Shape] = Counter()
        self.hashes = np.zeros(size, np.uint64)
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)

    def add(self, index: int, facts: Facts) -> None:
        self.stored.update([facts.stored] if facts.stored else [])
        self.transformed.update([] if facts.transformed is None else [facts.transformed])
        self.hashes[index] = facts.hash
        self.dull, self.animations = self.dull + facts.dull, self.animations + facts.animations
        for name, tally in facts.tallies.items():
            self.tallies[name].add(tally)


def audit(executor: Executor, name: str, advance: Callable[[], None]) -> Findings:
    findings = Findings(executor.size(name))
    for index, result in executor.map(name, _visit):
        if isinstance(result, Facts):
            findings.add(index, result)
        else:
            findings.bad[index] = result.message
        advance()
    return findings


def class_counts(dataset: Pipeline) -> list[tuple[str, int]]:
    """How many samples have each class. Empty unless they have one each, or a row of 0 and 1."""
    source = dataset.source
    if isinstance(source, FieldsSource) and isinstance(source.target, MultiHot):  # Its rows may be very long.
        totals = np.bincount(source.target.labels, minlength=len(source.classes))
        return list(zip(source.classes, totals.tolist(), strict=True))
    if (target := source.lists().get("targets")) is None:
        return []
    counts: Counter[int] = Counter()
    for label in map(target, range(source.size)):
        if isinstance(label, int):
            counts[label] += 1
        elif isinstance(label, list) and source.classes and all(each in (0, 1) for each in label):
            counts.update(number for number, each in enumerate(label) if each)
        else:
            return []
    named = [(name, counts[label]) for label, name in enumerate(source.classes)]
    return named or [(str(label), counts[label]) for label in sorted(counts)]


def class_names(dataset: Pipeline) -> list[str]:
    return list(dataset.source.classes)


def omissions(dataset: Pipeline) -> list[str]:
    return dataset.source.omissions()


def sample_name(dataset: Pipeline, index: int) -> str:
    return redact(dataset.source.name(index))


class _StrictDecoder(Decoder):
    facts: Facts

    def open(self, data: bytes) -> ImageReader:
        reader, facts = super().open(data), self.facts
        if isinstance(reader, Jpeg):  # Other formats are decoded whole as they are opened.
            reader.decode_with_pillow(max(SHRINKS))  # It reads the whole file even so.
            if libjpeg.AVAILABLE and not libjpeg.is_clean(reader.data):
                raise BadSample("is damaged: it decodes, but with warnings, so parts of it may be wrong")
        elif isinstance(reader, Converted):
            facts.dull += reader.scaled and is_faint(reader.whole())
            facts.animations += _is_animation(data, self.options.max_pixels)
        facts.stored = reader.width, reader.height
        facts.hash = facts.hash or xxhash.xxh3_64_intdigest(data)
        return reader


def _is_animation(data: bytes, max_pixels: int) -> bool:
    """A TIFF's pages have a key of their own."""
    with contextlib.suppress(BadSample), decoding():
        image = open_sized(data, max_pixels)
        return image.format not in ("TIFF", "PSD") and bool(getattr(image, "is_animated", False))
    return False


def _visit(dataset: Pipeline, index: int) -> Facts | Failure:
    if not isinstance(decoder := dataset.decoder, _StrictDecoder):
        dataset.decoder = decoder = _StrictDecoder(dataset.source, decoder.options, decoder.counts)
    decoder.facts = facts = Facts()
    dataset.on_read = lambda sample: facts.tallies.update(tallies(sample))
    keys = Keys(0, 0, np.array([index]), np.array([index]))
    samples = dataset.compute(keys, cached=False, downloading=True).samples
    assert not isinstance(samples, Stacked)  # That takes a cache.
    [sample] = samples
    if isinstance(sample, Failure):
        return sample
    if sample.arrays and not _is_listed(sample.tree_spec):
        first = sample.arrays[0]
        facts.transformed = (first.pixels.transpose(2, 0, 1) if isinstance(first, Planes) else first).shape
    return facts


def _is_listed(tree_spec: TreeSpec) -> bool:
    """Whether a sample's first part is batched as a list, as detection models take their images."""
    kind, children, *_ = tree_spec
    return kind == "each" or (bool(children) and _is_listed(children[0]))
