"""What tests share: made-up pictures, configs, and ways to look at a stream or a process."""

import hashlib
import io
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from loader_client.deliver.collate import samples_of
from loader_protocol.samples import Run
from loader_server.cache.memory import MemoryCache
from loader_server.config.reader import read_config
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.packing import Packer
from loader_server.pipeline.registry import DatasetRegistry
from loader_server.pipeline.results import Failure

ROOT = Path(__file__).parent.parent
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the optional real files are absent")

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALIZE = {"Normalize": {"mean": MEAN, "std": STD}}
AUGMENT = [{"RandomResizedCrop": {"size": 32}}, "RandomHorizontalFlip"]


def picture(height, width, seed=0):
    """Smooth colours with fine noise, so that both a shift and a blur show."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), np.int16)
    return Image.fromarray((smooth + random.integers(-25, 25, smooth.shape)).clip(0, 255).astype(np.uint8))


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def make_folder(root, count, classes=3, size=None):
    """A folder of `count` JPEGs in class folders, of mixed sizes unless `size` is given."""
    for number in range(count):
        folder = Path(root) / f"class{number % classes}"
        folder.mkdir(parents=True, exist_ok=True)
        height, width = size or (60 + 7 * (number % 9), 70 + 11 * (number % 5))
        picture(height, width, number).save(folder / f"{number:05}.jpg", subsampling=number % 3)
    return Path(root)


def folder_dataset(root, transforms=AUGMENT, **options):
    return {"source": {"type": "image_folder", "root": str(root)}, "transforms": transforms, **options}


def one_dataset(dataset, **settings):
    return {"workers": 2, **settings, "datasets": {"train": dataset}}


class InProcess:
    """A dataset's pipeline without a server: much quicker, where no socket or process is under test."""

    def __init__(self, dataset, memory=0, more=None, **settings):
        config = one_dataset(dataset, **settings)
        config["datasets"] |= more or {}
        self.registry = DatasetRegistry(read_config(config), MemoryCache(memory) if memory else None)
        self.dataset = self.registry.dataset("train")
        self.source = self.dataset.source

    def runs(self, indices=None, **key):
        """What the loader would report: packed runs, and a `Failure` for each bad sample."""
        return self.packed(indices, **key).runs

    def packed(self, indices=None, seed=0, epoch=0, pass_count=0):
        indices = np.arange(self.source.size) if indices is None else np.array(indices)
        packer = Packer(memoryview(bytearray()))
        keys = Keys(seed, epoch, np.arange(len(indices)), indices, pass_count)
        packer.pack(self.dataset.compute(keys).samples)
        return packer

    def samples(self, indices=None, **key):
        """Each sample as a `collate_fn` would get it, or its `Failure`."""
        samples = []
        for run in self.runs(indices, **key):
            if isinstance(run, Failure):
                samples.append(run)
            else:
                arrays = [memoryview(b"" if isinstance(array, slice) else array) for array in run.arrays]
                samples += samples_of([Run(run.samples, run.layout, arrays, run.values)], None)()
        return samples


def stream_digest(batches):
    """A digest of `(images, labels)` batches that does not depend on where the batches are cut."""
    digest = hashlib.sha256()
    for images, labels, *_ in batches:
        for image, label in zip(images, labels, strict=True):
            digest.update(image.contiguous().numpy().tobytes() + label.numpy().tobytes())
    return digest.hexdigest()


def as_tensor(image):
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_python(script, *arguments, folder, prefix=(), **options):
    """Run a script as a program of its own, and give what it printed."""
    path = Path(folder) / "script.py"
    path.write_text(textwrap.dedent(script))
    command = [*prefix, sys.executable, path, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def command_line(*arguments, **options):
    command = [sys.executable, "-m", "loader_server", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)


def torchrun(script, *arguments, **options):
    """Run a script on two ranks that meet on loopback, and give what they printed."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launcher, *meeting, script, *map(str, arguments)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
