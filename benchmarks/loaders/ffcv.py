"""FFCV over its own file of JPEGs or of raw pixels, at full size unless the work resizes them first."""

import itertools
import math
from importlib.metadata import version
from pathlib import Path

from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip, ToTensor, ToTorchImage
from ffcv.writer import DatasetWriter
from PIL import Image
from torchvision.datasets import ImageFolder

from benchmarks.loaders import Epochs
from benchmarks.measurement import Job
from benchmarks.workloads import LONGER_SIDE, SIZE

VERSION = version("ffcv")


def prepare(job: Job) -> None:
    path = _path(job)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(".unfinished")
        mode = "jpg" if job.measurement.loader == "ffcv-jpeg" else "raw"
        longest = LONGER_SIDE if job.measurement.workload == "resized" else None
        image = RGBImageField(write_mode=mode, max_resolution=longest, jpeg_quality=90)
        dataset = ImageFolder(job.folder)
        # A page must hold the largest decoded photo, and small ones suit the quasi-random order.
        largest = max(3 * math.prod(Image.open(photo).size) for photo, _ in dataset.samples)
        page = max(1 << 23, 1 << largest.bit_length())
        writer = DatasetWriter(str(unfinished), {"image": image, "label": IntField()}, page, job.cores)
        writer.from_indexed_dataset(dataset)
        unfinished.rename(path)


def epochs(job: Job, seed: int, address: str) -> Epochs:
    image = [
        RandomResizedCropRGBImageDecoder((SIZE, SIZE)),
        RandomHorizontalFlip(),
        ToTensor(),
        ToTorchImage(),
    ]
    quasi = job.measurement.loader == "ffcv-quasi"
    return itertools.repeat(
        Loader(
            str(_path(job)),
            batch_size=job.measurement.work.batch_size,
            num_workers=job.cores,
            order=OrderOption.QUASI_RANDOM if quasi else OrderOption.RANDOM,
            os_cache=not quasi,
            seed=seed,
            drop_last=False,
            pipelines={"image": image, "label": [IntDecoder(), ToTensor()]},
        )
    )


def _path(job: Job) -> Path:
    return job.prepared / "data.beton"
