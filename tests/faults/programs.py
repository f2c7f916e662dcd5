"""Training programs. `python -m tests.faults.programs NAME ARGUMENT` runs one, and prints its result as JSON."""

import gc
import itertools
import json
import logging
import multiprocessing
import os
import pickle
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch.multiprocessing
from torch.utils.data import DataLoader, TensorDataset

import loader_server
from loader_client import RemoteDataset
from tests.kit import stream_digest

logging.getLogger("loader_server").setLevel(logging.WARNING)  # A DataLoader would say what it has sped up.


def connect(address, seed=0, batch_size=10):
    data = RemoteDataset(address, batch_size=batch_size, shuffle=True, seed=seed, timeout=60)
    data.set_epoch(0)
    return data


def endless(data):
    return itertools.chain.from_iterable(itertools.repeat(data))


def usage():
    me = psutil.Process()
    time.sleep(0.1)  # A joined thread takes a moment to leave the kernel's list.
    maps = me.memory_maps() if sys.platform == "linux" else []
    return {
        "descriptors": me.num_fds(),
        "threads": me.num_threads(),
        "children": len(me.children()),
        "shared mappings": sum(entry.path.startswith(("/dev/shm", "/memfd")) for entry in maps),
        "MB": me.memory_info().rss / 1e6,
    }


def serve_and_train(config):
    with loader_server.start(config) as server:
        data = RemoteDataset(server.address, batch_size=128, sampler=[number % 100 for number in range(256)])
        batches = [images for images, _ in data]
        batches += loader_server.DataLoader([torch.ones(3, 224, 224)] * 256, 128, num_workers=1)
        return {
            "batches": [[str(images.dtype), *images.shape] for images in batches],
            "shm": os.listdir("/dev/shm") if os.path.exists("/dev/shm") else None,
            "shared": any(images.is_shared() for images in batches),
        }


def many_experiments_and_kept_labels(address):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    gc.disable()  # Dropping a dataset must be enough, whenever the collector next runs.
    seen = {"experiments": [], "labels": []}
    for number in range(200):
        for _ in itertools.islice(connect(address, number), 2):
            pass
        if number in (19, 199):
            seen["experiments"].append(usage())
    kept = []
    for _, labels in itertools.islice(endless(connect(address, batch_size=2)), 2000):
        kept.append(labels)
        if len(kept) in (100, 2000):
            seen["labels"].append(usage())
    return {**seen, "kept": len(kept)}


def forks(address):
    members = [connect(address, seed) for seed in range(15)]
    assert len(members[1]) == 10  # One is connected when it is pickled.
    batches = iter(connect(address))
    head = [next(batches), next(batches)]
    with multiprocessing.get_context("fork").Pool(3) as pool:
        ensemble = pool.map(stream_digest, members)
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.write(writing, stream_digest([*head, *batches]).encode())
        sys.exit()  # Its exit handlers must leave the parent's connection alone.
    assert os.wait()[1] == 0
    return {
        "pool": ensemble,
        "child": os.read(reading, 64).decode(),
        "parent": stream_digest([*head, *batches]),
    }


def _spawned(rank, data, folder):
    data.set_epoch(0)
    Path(folder, str(rank)).write_text(stream_digest(data))


def spawns(address):
    data = connect(address)
    batches = iter(data)
    next(batches)
    with tempfile.TemporaryDirectory() as folder:
        context = torch.multiprocessing.spawn(_spawned, (data, folder), nprocs=2, join=False)
        del data, batches  # This is what unlinks a DataLoader's semaphores before the children rebuild them.
        gc.collect()
        while not context.join():
            pass
        return [path.read_text() for path in Path(folder).iterdir()]


def dataloader(seed=0, batch_size=10, kind=None):
    pairs = TensorDataset(torch.arange(400.0).view(100, 4), torch.arange(100))
    kind, generator = kind or loader_server.DataLoader, torch.Generator().manual_seed(seed)
    return kind(pairs, batch_size, shuffle=True, num_workers=1, generator=generator)


def _digest_of_dataloader(seed):
    return stream_digest(dataloader(seed))


def _spawned_dataloader(pickled, path):
    multiprocessing.set_start_method("fork", force=True)  # It saves importing torch once more.
    Path(path).write_text(stream_digest(pickle.loads(pickled)))


def dataloaders(_):
    """The programs above, with a DataLoader."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    gc.disable()
    seen = {"experiments": [], "labels": []}
    seen["torch"] = [stream_digest(dataloader(seed, kind=DataLoader)) for seed in range(4)]
    for number in range(10):
        next(iter(dataloader(number)))
        if number in (1, 9):
            seen["experiments"].append(usage())
    kept = []
    for labels in loader_server.DataLoader(range(2001), num_workers=1):
        kept.append(labels)
        if len(kept) in (100, 2000):
            seen["labels"].append(usage())
    batches = iter(dataloader())
    head = [next(batches), next(batches)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        seen["pool"] = pool.map(_digest_of_dataloader, range(4))
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writing, stream_digest([*head, *batches]).encode())
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    seen |= {"child": os.read(reading, 64).decode(), "parent": stream_digest([*head, *batches])}
    with tempfile.NamedTemporaryFile("r") as file:
        arguments = pickle.dumps(dataloader()), file.name
        spawned = multiprocessing.get_context("spawn").Process(target=_spawned_dataloader, args=arguments)
        spawned.start()
        spawned.join()
        return {**seen, "kept": len(kept) - 1, "spawned": file.read()}


def train_for_ever(address):
    for _ in endless(connect(address)):
        pass


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
