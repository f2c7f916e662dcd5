import io
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from loader_server.decode.formats import HEADER_BYTES, open_reader, upright_size
from loader_server.errors import BadSample
from loader_server.pipeline.keys import Keys
from tests.kit import REAL_DATA, InProcess, encoded, needs_real_data, picture
from tests.sources.mock_store import MockStore


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def check(data, apply_exif):
    reader = open_reader(data, apply_exif, 10**9)
    assert upright_size(data, apply_exif, 10**9) == (reader.height, reader.width)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "BMP", "GIF"])
@pytest.mark.parametrize("apply_exif", [True, False])
def test_the_size_is_that_of_the_decoded_image(kind, apply_exif):
    for orientation in range(1, 9):
        check(encoded(picture(20, 30), kind, exif=turned(orientation)), apply_exif)


def test_a_pngs_orientation_may_follow_its_pixels():
    data = encoded(picture(20, 30), "PNG", exif=turned(6))
    start, pixels = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    late = data[:start] + data[pixels:-12] + data[start:pixels] + data[-12:]
    assert upright_size(late, True, 10**9) == (30, 20)
    check(late, True)


@needs_real_data
def test_real_files():
    paths = [path for path in REAL_DATA.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg", ".png")]
    for data in (path.read_bytes() for path in paths):
        try:
            open_reader(data, True, 10**9)
        except BadSample:
            continue
        check(data, True)


def sizes_of(source):
    listed = InProcess({"source": source}).dataset.listed("sizes", Keys(0, 0, np.arange(3), np.arange(3)))
    return [list(map(int, size.arrays)) for size in listed.samples]


FILES = {
    "a/0.jpg": encoded(picture(400, 500), quality=100, exif=turned(8)),
    "a/1.jpg": encoded(picture(21, 31), icc_profile=bytes(2 * HEADER_BYTES)),
    "a/2.png": encoded(picture(200, 300), "PNG"),
}


@pytest.mark.parametrize("kind", ["folder", "zip", "tar", "tar.gz", "fields"])
def test_every_kind_of_storage_gives_sizes(tmp_path, kind):
    (tmp_path / "folder/a").mkdir(parents=True)
    path = tmp_path / f"data.{kind}"
    with (
        zipfile.ZipFile(path, "w")
        if kind == "zip"
        else tarfile.open(path, "w:gz" if "gz" in kind else "w") as archive
    ):
        for name, data in FILES.items():
            (tmp_path / "folder" / name).write_bytes(data)
            if kind == "zip":
                archive.writestr(name, data)
            else:
                (member := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    source = {"type": "image_folder", "root": str(path if kind == "zip" else tmp_path / "folder")}
    if kind == "fields":
        source["fields"] = {"image": "image"}
    if "tar" in kind:
        source = {"type": "tar", "shards": str(path)}
    assert sizes_of(source) == [[500, 400], [21, 31], [200, 300]]


def test_remote_files_give_sizes():
    with MockStore() as store:
        store.files.update({f"set/{name}": data for name, data in FILES.items()})
        source = {"type": "image_folder", "root": f"{store.root('http')}/set"}
        assert sizes_of(source) == [[500, 400], [21, 31], [200, 300]]
        store.shutdown()


class Sized(list):
    sizes = ((1, 2), (3, 4), (5, 6))


def sized():
    return Sized("abc")


def test_a_users_dataset_gives_its_own():
    assert sizes_of({"type": "python", "factory": f"{__name__}:sized"}) == [[1, 2], [3, 4], [5, 6]]
