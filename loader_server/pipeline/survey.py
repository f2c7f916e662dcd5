"""What a look at a few of a source's images says about `range` and `background`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from loader_server.config.model import DatasetConfig
from loader_server.decode.extensions import JPEG
from loader_server.decode.formats import Conversion, Converted, open_reader
from loader_server.decode.tones import LowContrast, NeedsBackground, NeedsRange, Span, Unsettled
from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import ImageReader
from loader_server.sources.base import SampleKey, Source
from loader_server.sources.storage.transient import is_transient
from loader_server.sources.storage.urls import redact

_AT_START = 8


@dataclass
class Survey:
    options: DatasetConfig
    samples: int = 0
    full_range: int = 0
    """How many deep files needed no `range`."""
    refused: list[tuple[str, Unsettled]] = field(default_factory=list)

    def open(self, name: str, data: bytes) -> ImageReader:
        options, how = self.options, Conversion.of(self.options)
        try:
            reader = open_reader(data, options.exif == "apply", options.max_pixels, how)
        except Unsettled as error:
            self.refused.append((name, error))
            return open_reader(
                data, options.exif == "apply", options.max_pixels, replace(how, dark_frames=True)
            )
        self.full_range += isinstance(reader, Converted) and reader.scaled
        return reader

    def look_at(self, source: Source, indices: Iterable[int]) -> None:
        """Only a transient error is raised. Others are reported when their sample is asked for."""

        def decode(index: int, read: Callable[[int], bytes], first: bool = True) -> LazyImage:
            return LazyImage.of(self.open(source.name(index), read(index)))

        for index in indices:
            self.samples += 1
            try:
                source.read(SampleKey(index, 0, 0), decode)
            except Exception as error:
                if is_transient(error):
                    raise

    @property
    def has_dark_frames(self) -> bool:
        """Whether at least half of the deep files use their range, so that the others are just dark."""
        return self.full_range >= max(1, sum(isinstance(error, LowContrast) for _, error in self.refused))

    def faults(self) -> list[tuple[str, Unsettled]]:
        dark = LowContrast if self.has_dark_frames else ()
        return [(name, error) for name, error in self.refused if not isinstance(error, dark)]

    def keys(self) -> dict[str, Any]:
        """The `range` and `background` that would settle the faults, as far as any is needed."""
        errors = [error for _, error in self.faults()]
        keys: dict[str, Any] = {}
        if spans := [error.span for error in errors if isinstance(error, NeedsRange)]:
            keys["range"] = reduce(Span.joined, spans).as_range()
        if levels := [error.background for error in errors if isinstance(error, NeedsBackground)]:
            keys["background"] = max(levels, key=levels.count)
        return keys


def spread(size: int, count: int) -> list[int]:
    """Not at even steps, which could keep time with a pattern in the files."""
    return sorted(np.random.default_rng(0).choice(size, min(size, count), replace=False).tolist())


def check_images(source: Source, options: DatasetConfig) -> None:
    """Refuses a dataset of which most would be refused sample by sample. Nothing is downloaded for that."""
    indices = spread(source.size, _AT_START)
    if source.is_remote or all(source.name(index).lower().endswith(JPEG) for index in indices):
        return

    def look() -> str:
        survey = Survey(options)
        try:
            survey.look_at(source, indices)
        except Exception:  # The workers have more patience with the storage.
            return ""
        if 2 * len(faults := survey.faults()) <= survey.samples:
            return ""
        return redact("{} {}.".format(*faults[0]))

    try:
        fault = run_in_subprocess(look)  # Decoders may start threads.
    except ServerError:  # A file crashed its decoder, and will be named when it does so in a worker.
        return
    if fault:
        raise ServerError(fault)
