"""loader-server, through its public interface alone."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from benchmarks.measurement import Job
from loader_client import RemoteDataset

VERSION = version("loader-server")


def cache(job: Job) -> dict[str, Any]:
    if job.measurement.cache == "default":
        return {}
    return {"memory": job.memory_tier} | ({"dir": str(job.prepared)} if job.measurement.on_disk else {})


def config(job: Job) -> dict[str, Any]:
    work = job.measurement.work
    params = {"size": work.buckets[0]} if work.buckets else {}
    dataset = {"source": _source(job), "params": params, "transforms": work.transforms}
    return {"workers": job.cores, "cache": cache(job), "datasets": {"data": dataset}}


def prepare(job: Job) -> None:
    if job.measurement.on_disk:
        path = job.prepared.with_suffix(".yaml")
        path.write_text(json.dumps(config(job)))
        subprocess.run([sys.executable, "-m", "loader_server", "prepare", "--config", str(path)], check=True)


def epochs(job: Job, seed: int, address: str) -> Iterator[RemoteDataset]:
    work = job.measurement.work
    order = {"shuffle": work.shuffle, "seed": seed, "repeats": work.repeats, "buckets": work.buckets}
    return itertools.repeat(RemoteDataset(address, "data", batch_size=work.batch_size, **order))


def _source(job: Job) -> dict[str, Any]:
    folder = job.folder
    if job.measurement.work.code:
        kwargs = {"folder": str(folder), "workload": job.measurement.workload}
        factory, persistent = "benchmarks.torch_datasets:stock", job.measurement.persistent
        return {"type": "python", "factory": factory, "kwargs": kwargs, "persistent": persistent}
    sources = {
        "manifest": {"type": "manifest", "path": f"{folder}/list.csv"},
        "tar": {"type": "tar", "shards": f"{folder}/*.tar"},
        "captions": {
            "type": "tar",
            "shards": f"{folder}/*.tar",
            "fields": {"image": {"from": "jpg", "as": "image"}, "text": {"from": "txt", "as": "text"}},
        },
        "parquet": {"type": "parquet", "files": f"{folder}/*.parquet"},
        "png": {
            "type": "segmentation",
            "images": f"{folder}/images",
            "masks": f"{folder}/masks",
        },
        "yolo": {"type": "yolo", "images": f"{folder}/images"},
        "small": {"type": "image_folder", "root": f"{folder}/images"},
    }
    return sources.get(job.measurement.data, {"type": "image_folder", "root": str(folder)})
