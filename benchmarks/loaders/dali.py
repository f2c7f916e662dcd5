"""NVIDIA DALI with no GPU. It decodes only the crop, and flips while it resizes."""

from collections.abc import Iterator
from typing import Any

import torch
from nvidia import dali
from nvidia.dali import fn, types
from torch.utils.dlpack import from_dlpack

from benchmarks.loaders import Epochs
from benchmarks.measurement import Job
from benchmarks.workloads import MEAN, SIZE, STD

VERSION = dali.__version__


def epochs(job: Job, seed: int, address: str) -> Epochs:
    work = job.measurement.work
    pipeline = dali.Pipeline(work.batch_size, job.cores, device_id=None, seed=seed + 1)
    with pipeline:
        pipeline.set_outputs(*_graph(job))
    pipeline.build()

    def one_pass() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for _ in range(0, pipeline.epoch_size("files"), work.batch_size):
            images, labels = (from_dlpack(output.as_tensor()) for output in pipeline.run())
            yield images.permute(0, 3, 1, 2) if work.dtype == "uint8" else images, labels

    while True:
        yield one_pass()


def _graph(job: Job) -> tuple[Any, Any]:
    jpegs, labels = fn.readers.file(file_root=str(job.folder), shuffle_after_epoch=True, name="files")
    crops = fn.decoders.image_random_crop(
        jpegs, device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
    )
    images = fn.resize_crop_mirror(
        crops,
        size=[SIZE, SIZE],
        mirror=fn.random.coin_flip(),
        interp_type=types.INTERP_LINEAR,
        antialias=True,
    )
    if job.measurement.work.dtype == "float32":
        mean, std = [255 * value for value in MEAN], [255 * value for value in STD]
        images = fn.crop_mirror_normalize(images, mean=mean, std=std, output_layout="CHW")
    return images, labels
