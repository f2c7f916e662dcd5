"""Prints mid-epoch states, and the samples that follow them, as the importable loader-server gives them.

states.json is this script's output for release 5c72f6d. It uses public interfaces only, so it runs against any
checkout:

    PYTHONPATH=$CHECKOUT:$CHECKOUT/client:$CHECKOUT/protos python tests/released/record.py
"""

import hashlib
import io
import json
import random
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

import loader_server
from loader_client import RemoteDataset

HERE = Path(__file__).parent
SIZE, CLASSES = 24, ["ant", "bee", "cat"]
SOURCES = ["image_folder", "manifest", "tar", "parquet", "segmentation", "coco", "python"]
EPOCH, STEPS, BATCH_SIZE = 1, 2, 3


class WithReplacement:
    """A sampler that draws from the global generator, which the client seeds."""

    def __len__(self):
        return 20

    def __iter__(self):
        return (int(SIZE * random.random()) for _ in range(len(self)))


# Each case is a dataset's name, and the RemoteDataset arguments of each rank.
CASES = {name: (name, [{"shuffle": True}]) for name in SOURCES} | {
    "unshuffled": ("image_folder", [{}]),
    "indices": ("manifest", [{"shuffle": True, "indices": range(SIZE - 1, 0, -2)}]),
    "sampler": ("tar", [{"sampler": WithReplacement()}]),
    "two_ranks": ("image_folder", [{"shuffle": True, "rank": rank, "world_size": 2} for rank in (0, 1)]),
}


def write_project(folder):
    """Write the config and its data, and return the config's path."""
    for name in ("data.yaml", "released_dataset.py"):
        shutil.copy(HERE / name, folder)
    names = [f"{CLASSES[number % 3]}/{number:02}.png" for number in range(SIZE)]
    labels = [number % 3 for number in range(SIZE)]
    shapes = [(14 + number % 4, 13 + number % 5) for number in range(SIZE)]
    for name, shape in zip(names, shapes, strict=True):
        write_png(folder / "photos" / name, noise(name, (*shape, 3)))
        write_png(folder / "masks" / name, noise(name, shape) % 5)
    images = [(folder / "photos" / name).read_bytes() for name in names]

    rows = [f"photos/{name},{CLASSES[label]}\n" for name, label in zip(names, labels, strict=True)]
    (folder / "list.csv").write_text("path,label\n" + "".join(rows))
    for shard in (0, 1):
        with tarfile.open(folder / f"shard-{shard}.tar", "w") as tar:
            for number in range(shard, SIZE, 2):
                add_member(tar, f"{number:02}.png", images[number])
                add_member(tar, f"{number:02}.cls", str(labels[number]).encode())
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": labels}), folder / "rows.parquet")
    (folder / "instances.json").write_text(json.dumps(coco(names, shapes)))
    return folder / "data.yaml"


def noise(name, shape):
    """Bytes from a hash, because NumPy's generators may change between its versions."""
    data = hashlib.shake_128(name.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(data, np.uint8).reshape(shape)


def write_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def add_member(tar, name, data):
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def coco(names, shapes):
    boxes = [(number, box) for number in range(SIZE) for box in range(number % 4)]
    return {
        "categories": [{"id": 10 * (label + 1), "name": name} for label, name in enumerate(CLASSES)],
        "images": [
            {"id": 100 + number, "file_name": name, "height": height, "width": width}
            for number, (name, (height, width)) in enumerate(zip(names, shapes, strict=True))
        ],
        "annotations": [
            {"id": id, "image_id": 100 + number, "category_id": 10 * (box + 1), "bbox": [3 * box, 2, 5, 8]}
            for id, (number, box) in enumerate(boxes)
        ],
    }


def open_dataset(address, name, arguments):
    return RemoteDataset(address, name, batch_size=BATCH_SIZE, seed=5, with_index=True, **arguments)


def describe(batches):
    """Each sample as its index and a digest of its values."""
    return [
        f"{int(index)} {hashlib.sha256(json.dumps(plain(sample)).encode()).hexdigest()[:16]}"
        for *columns, indices in batches
        for *sample, index in zip(*columns, indices, strict=True)
    ]


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(value[key]) for key in sorted(value)}
    return [str(value.dtype), value.tolist()] if hasattr(value, "dtype") else value


def record(address, name, arguments):
    """One rank's state after a few steps, and the rest of that same pass."""
    with open_dataset(address, name, arguments) as dataset:
        dataset.set_epoch(EPOCH)
        batches = iter(dataset)
        for _ in range(STEPS):
            next(batches)
        return {"state": dataset.state_dict(), "following": describe(batches)}


def main():
    with tempfile.TemporaryDirectory() as folder, loader_server.start(write_project(Path(folder))) as server:
        recorded = {
            case: [record(server.address, name, arguments) for arguments in ranks]
            for case, (name, ranks) in CASES.items()
        }
    print(json.dumps(recorded, indent=1))


if __name__ == "__main__":
    main()
