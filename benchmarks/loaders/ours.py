"""loader-server, through its public interface alone."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.data import read_through
from benchmarks.measurement import Job
from loader_client import RemoteDataset

VERSION = version("loader-server")


def store(job: Job) -> Path:
    return job.root / "tiles"


def config(job: Job) -> dict[str, Any]:
    measurement = job.measurement
    caches = {
        "none": {"memory": 0},
        "tiles": {"memory": 0, "dir": str(store(job))},
        "default": {},
    }
    dataset: dict[str, Any] = {"source": _source(job)}
    if measurement.source != "python":
        dataset["transforms"] = measurement.work.transforms
    return {"workers": job.cores, "cache": caches[measurement.cache], "datasets": {"data": dataset}}


def prepare(job: Job) -> None:
    if job.measurement.cache == "tiles":
        path = job.root / "tiles.yaml"
        path.write_text(json.dumps(config(job)))
        command = [sys.executable, "-m", "loader_server", "prepare", "--config", str(path)]
        subprocess.run(command, check=True)
        read_through(store(job))


def epochs(job: Job, seed: int, address: str) -> Iterator[RemoteDataset]:
    work = job.measurement.work
    return itertools.repeat(
        RemoteDataset(address, "data", batch_size=work.batch_size, shuffle=work.shuffle, seed=seed)
    )


def _source(job: Job) -> dict[str, Any]:
    folder = job.folder
    if job.measurement.source == "python":
        kwargs = {"folder": str(folder), "workload": job.measurement.workload}
        return {"type": "python", "factory": "benchmarks.torch_datasets:stock", "kwargs": kwargs}
    sources = {
        "manifest": {"type": "manifest", "path": f"{folder}/list.csv"},
        "tar": {"type": "tar", "shards": f"{folder}/*.tar"},
        "parquet": {"type": "parquet", "files": f"{folder}/*.parquet"},
        "segmentation": {
            "type": "segmentation",
            "images": f"{folder}/images",
            "masks": f"{folder}/masks",
        },
        "small": {"type": "image_folder", "root": f"{folder}/images"},
    }
    return sources.get(job.measurement.data, {"type": "image_folder", "root": str(folder)})
