"""The data sets, each made once from the user's photos and kept in the work folder."""

import csv
import hashlib
import io
import itertools
import math
import os
import random
import shutil
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from benchmarks.workloads import COLUMNS

COPIES = 5120  # a whole number of batches
CLASSES = 10
SMALL_IMAGES = 50_000  # at the default number of copies


@dataclass(frozen=True)
class Data:
    photos: list[Path]
    copies: int
    root: Path

    def share(self, share: float) -> int:
        return math.ceil(share * self.copies)

    def pixel_bytes(self) -> int:
        """The size of the usual data set when decoded."""
        sizes = []
        for path in self.photos:
            with Image.open(path) as image:
                sizes.append(3 * image.width * image.height)
        return sum(itertools.islice(itertools.cycle(sizes), self.copies))

    def build(self, name: str) -> Path:
        """The folder of a data set. It takes its name only when it is complete."""
        folder = self.root / name
        if not folder.exists():
            unfinished = self.root / f"{name}.unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            _BUILDERS[name](self, unfinished)
            unfinished.rename(folder)
        return folder


def open_data(photos: Path, work: Path, copies: int = COPIES) -> Data:
    """Other photos, or another number of copies, get another folder under `work`."""
    candidates = (p for p in sorted(photos.rglob("*")) if p.suffix.lower() in (".jpg", ".jpeg"))
    found = list(itertools.islice(filter(_is_plain, candidates), copies))
    if not found:
        raise ValueError(f"{photos} holds no upright RGB or grey JPEG. Name a folder of photos.")
    identity = repr((copies, [(path.name, path.stat().st_size) for path in found]))
    return Data(found, copies, work.resolve() / hashlib.sha256(identity.encode()).hexdigest()[:8])


def labelled(folder: Path) -> list[tuple[Path, int]]:
    """The JPEGs in a folder of numbered classes, with their labels."""
    return [(path, int(path.parent.name)) for path in sorted(folder.glob("*/*.jpg"))]


def caption(path: Path) -> str:
    return f"Photo number {path.stem}, which shows something of class {path.parent.name} in daylight."


def files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file())


def read_through(folder: Path) -> None:
    """Bring a folder into the page cache."""
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def drop_from_page_cache(folder: Path) -> None:
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            os.fdatasync(file)  # pages that wait to be written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _is_plain(path: Path) -> bool:
    """Loaders disagree on CMYK, turned and misnamed files, so those are not the same work."""
    try:
        with Image.open(path) as image:
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            return upright and image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
    except OSError:
        return False


def _encode(image: Image.Image, kind: str, quality: int = 90) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=quality)
    return buffer.getvalue()


def _write_copies(
    contents: Iterator[bytes], count: int, out: Path, suffix: str, classes: bool = True
) -> None:
    """Real files that differ in their last bytes, so that no cache can merge them."""
    for index, content in zip(range(count), itertools.cycle(contents)):
        folder = out / str(index % CLASSES) if classes else out
        folder.mkdir(exist_ok=True)
        (folder / f"{index:06}{suffix}").write_bytes(content + str(index).encode())


def _folder(data: Data, out: Path, share: float = 1) -> None:
    _write_copies(map(Path.read_bytes, data.photos), data.share(share), out, ".jpg")


def _lmdb(data: Data, out: Path) -> None:
    import lmdb

    with lmdb.open(str(out), map_size=1 << 40) as env, env.begin(write=True) as transaction:
        for index, (path, _) in enumerate(labelled(data.build("fewer"))):
            transaction.put(b"image-%d" % index, path.read_bytes())
            transaction.put(b"caption-%d" % index, caption(path).encode())


def _rows(data: Data, out: Path, share: float) -> None:
    np.save(out / "rows.npy", np.random.default_rng(0).random((data.share(share), COLUMNS), np.float32))


def _manifest(data: Data, out: Path) -> None:
    _folder(data, out)
    with (out / "list.csv").open("w", newline="") as file:
        rows = [(path.relative_to(out), label) for path, label in labelled(out)]
        csv.writer(file).writerows([("path", "label"), *rows])


def _write_shard(path: Path, samples: list[tuple[Path, int]], captions: bool) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as shard:
        for photo, label in samples:
            text = (".txt", caption(photo).encode()) if captions else (".cls", b"%d" % label)
            for suffix, content in ((".jpg", photo.read_bytes()), text):
                member = tarfile.TarInfo(photo.stem + suffix)
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


def _tar(data: Data, out: Path) -> None:
    """One shard, since turboloader reads no more."""
    _write_shard(out / "0.tar", labelled(data.build("folder")), captions=False)


def _captions(data: Data, out: Path) -> None:
    """Many shards, since WebDataset gives each worker whole ones."""
    samples = labelled(data.build("folder"))
    for start in range(0, len(samples), 64):
        _write_shard(out / f"{start:06}.tar", samples[start : start + 64], captions=True)


def _parquet(data: Data, out: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    samples = labelled(data.build("folder"))
    for start in range(0, len(samples), 1000):
        rows = [
            {"image": {"bytes": path.read_bytes(), "path": path.name}, "label": label}
            for path, label in samples[start : start + 1000]
        ]
        # Hugging Face writes image sets in groups of 100 rows.
        pq.write_table(pa.Table.from_pylist(rows), out / f"{start:06}.parquet", row_group_size=100)


def _png(data: Data, out: Path) -> None:
    def mask(path: Path) -> bytes:
        """Large regions of up to 21 palette indices, like VOC's."""
        photo = Image.open(path).convert("RGB")
        regions = photo.resize((12, 12)).quantize(21)
        return _encode(regions.resize(photo.size, Image.Resampling.NEAREST), "PNG")

    photos = (_encode(Image.open(path).convert("RGB"), "PNG") for path in data.photos)
    _write_copies(photos, data.share(0.2), out / "images", ".png", classes=False)
    _write_copies(map(mask, data.photos), data.share(0.2), out / "masks", ".png", classes=False)


def _yolo(data: Data, out: Path) -> None:
    """Photos of COCO's size, with its seven objects on average."""

    def photo(path: Path) -> bytes:
        image = Image.open(path).convert("RGB")
        return _encode(image.resize((640, 480) if image.width >= image.height else (480, 640)), "JPEG")

    _write_copies(map(photo, data.photos), data.share(0.2), out / "images", ".jpg", classes=False)
    (out / "labels").mkdir()
    draw = random.Random(0)
    for index in range(data.share(0.2)):
        boxes = [
            (draw.randrange(CLASSES), *(draw.uniform(low, low + 0.4) for low in (0.3, 0.3, 0.05, 0.05)))
            for _ in range(draw.randint(1, 13))
        ]
        np.savetxt(out / "labels" / f"{index:06}.txt", boxes, "%.6g")


def _large(data: Data, out: Path) -> None:
    """12-megapixel mosaics. Each is worth some forty photos, so there are fewer."""

    def mosaic(seed: int) -> bytes:
        chooser, canvas = random.Random(seed), Image.new("RGB", (4000, 3000))
        for corner in itertools.product(range(0, 4000, 500), range(0, 3000, 375)):
            canvas.paste(Image.open(chooser.choice(data.photos)).resize((500, 375)), corner)
        return _encode(canvas, "JPEG", quality=92)

    _write_copies(map(mosaic, range(16)), max(data.copies // 20, 1), out, ".jpg")


def _patches(data: Data, out: Path, count: int) -> list[np.ndarray]:
    """32x32 patches, saved as one array."""
    thumbnails = [np.asarray(Image.open(p).convert("RGB").resize((96, 96))) for p in data.photos]
    corners = np.random.default_rng(0).integers(0, 64, (count, 2))
    patches = [t[y : y + 32, x : x + 32] for t, (y, x) in zip(itertools.cycle(thumbnails), corners)]
    np.save(out / "pixels.npy", np.stack(patches))
    return patches


def _cifar(data: Data, out: Path) -> None:
    _patches(data, out, data.share(3))


def _small(data: Data, out: Path) -> None:
    """PNG files for us, and one array for the DataLoader."""
    count = data.copies * SMALL_IMAGES // COPIES
    patches = _patches(data, out, count)
    (out / "images").mkdir()
    pngs = (_encode(Image.fromarray(patch), "PNG") for patch in patches)
    _write_copies(pngs, count, out / "images", ".png")


# Work that is slow, or timed only from its second epoch, gets fewer files, so that its first epoch is short.
_BUILDERS: dict[str, Callable[[Data, Path], None]] = {
    "folder": _folder,
    "manifest": _manifest,
    "tar": _tar,
    "captions": _captions,
    "parquet": _parquet,
    "fewer": partial(_folder, share=0.4),
    "few": partial(_folder, share=0.1),
    "lmdb": _lmdb,
    "png": _png,
    "yolo": _yolo,
    "rows": partial(_rows, share=20),
    "few-rows": partial(_rows, share=0.1),
    "cifar": _cifar,
    "large": _large,
    "small": _small,
}
