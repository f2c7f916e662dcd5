"""FFCV over its own file of JPEGs or of raw pixels, at the photos' full size."""

import itertools
from importlib.metadata import version
from pathlib import Path

from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip, ToTensor, ToTorchImage
from ffcv.writer import DatasetWriter
from torchvision.datasets import ImageFolder

from benchmarks.data import read_through
from benchmarks.loaders import Epochs
from benchmarks.measurement import Job
from benchmarks.workloads import SIZE

VERSION = version("ffcv")


def prepare(job: Job) -> None:
    path = _path(job)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(".unfinished")
        mode = "raw" if job.measurement.loader == "ffcv-raw" else "jpg"
        fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=90), "label": IntField()}
        # A page must hold the largest decoded photo.
        writer = DatasetWriter(str(unfinished), fields, page_size=1 << 26, num_workers=job.cores)
        writer.from_indexed_dataset(ImageFolder(job.folder))
        unfinished.rename(path)
    read_through(path.parent)


def epochs(job: Job, seed: int, address: str) -> Epochs:
    image = [
        RandomResizedCropRGBImageDecoder((SIZE, SIZE)),
        RandomHorizontalFlip(),
        ToTensor(),
        ToTorchImage(),
    ]
    return itertools.repeat(
        Loader(
            str(_path(job)),
            batch_size=job.measurement.work.batch_size,
            num_workers=job.cores,
            order=OrderOption.RANDOM,
            os_cache=True,
            seed=seed,
            drop_last=False,
            pipelines={"image": image, "label": [IntDecoder(), ToTensor()]},
        )
    )


def _path(job: Job) -> Path:
    return job.root / job.measurement.loader / "data.beton"
