"""turboloader's fused path. It decodes only the crop, on a pool with a thread a core."""

import itertools

import turboloader

from benchmarks.loaders import Epochs
from benchmarks.measurement import Job
from benchmarks.workloads import SIZE

VERSION = turboloader.__version__


def epochs(job: Job, seed: int, address: str) -> Epochs:
    loader = turboloader.DataLoader(
        str(job.folder / "0.tar"),
        batch_size=job.measurement.work.batch_size,
        num_workers=job.cores,
        shuffle=True,
        seed=seed,
        image_size=SIZE,
        output_format="pytorch",
        transform=turboloader.ImageNetNormalize(),
        train_aug=True,
        antialias=True,
        pin_memory=True,  # without a GPU this only recycles buffers, which saves page faults
    )
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        yield loader
