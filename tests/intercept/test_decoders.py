import pickle

import cv2
import numpy as np
import pytest
import torch
import torchvision.io
from cv2 import imread

from loader_protocol.report import CacheReport
from tests.intercept.stand_ins import installed, new_cache, optimized, outcome, write_files
from tests.kit import picture, run_python


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return [*write_files(folder), folder / "missing.jpg", folder]


def described(decode, path):
    """It also spoils the result, which must not reach the cache."""
    result = outcome(decode, path)
    if not isinstance(result, np.ndarray | torch.Tensor):
        return result
    array = np.asarray(result)
    description = type(result), array.dtype, array.shape, array.strides, array.tobytes()
    array[...] = 0
    return description


def check(decoders, files):
    cache, counts = new_cache(), CacheReport()
    expected = [described(decode, path) for path in files for decode in decoders]
    for _ in range(3):
        counts.hits = 0
        with optimized("exact", cache, counts):
            assert [described(decode, path) for path in files for decode in decoders] == expected
    assert counts.hits > 0.8 * sum(len(each or ()) == 5 for each in expected)


@installed
def test_opencv_gives_its_own_arrays_cold_and_cached(files):
    flags = [cv2.IMREAD_UNCHANGED, cv2.IMREAD_GRAYSCALE, cv2.IMREAD_REDUCED_COLOR_2, 129]
    decoders = [
        lambda path: imread(str(path)),
        lambda path: cv2.imread(filename=path, flags=cv2.IMREAD_COLOR),
        lambda path: cv2.imread(path, "colour"),
        lambda path: cv2.imdecode(np.fromfile(path, np.uint8)),
        *(lambda path, flag=flag: cv2.imread(path, flag) for flag in flags),
        *(lambda path, flag=flag: cv2.imdecode(np.fromfile(path, np.uint8), flag) for flag in flags),
    ]
    check(decoders, files)
    assert pickle.loads(pickle.dumps(cv2.imread)) is imread


@installed
def test_torchvision_gives_its_own_tensors_cold_and_cached(files):
    io = torchvision.io
    decoders = [
        lambda path: io.read_image(str(path)),
        lambda path: io.decode_image(path, "RGB"),
        lambda path: io.decode_image(input=io.read_file(path), mode=io.ImageReadMode.GRAY),
        lambda path: io.decode_image(path, apply_exif_orientation=True),
        lambda path: io.decode_jpeg(io.read_file(path)),
        lambda path: io.decode_png(io.read_file(path), io.ImageReadMode.RGB),
        lambda path: io.decode_png(str(path)),
    ]
    # torchvision itself crashes on the first, and leaves part of the second uninitialised.
    check(decoders, [path for path in files if path.name not in ("scrambled.png", "P4.png")])


@installed
def test_what_was_just_encoded_is_not_kept():
    cache, pixels = new_cache(), np.array(picture(30, 30))
    with optimized("exact", cache):
        assert cv2.imdecode(cv2.imencode(".jpg", pixels)[1], cv2.IMREAD_COLOR).shape == (30, 30, 3)
        data = torchvision.io.encode_jpeg(torch.from_numpy(pixels).permute(2, 0, 1), 40)
        assert torchvision.io.decode_jpeg([data])[0].shape == torchvision.io.decode_jpeg(data).shape
    assert cache.memory.used == 0


def test_a_dataset_is_sped_up_in_the_workers_alone_even_if_it_imports_late(files, tmp_path):
    (tmp_path / "late.py").write_text(f"""
class Late:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        from PIL.Image import open
        from torchvision.io import read_image

        return read_image({str(files[0])!r}).sum(), sum(open({str(files[0])!r}).tobytes())
""")
    script = """
        import cv2, PIL.Image, loader_server
        from loader_client import RemoteDataset
        from loader_server.server.probe import ask_report

        source = {"type": "python", "factory": "late:Late"}
        with loader_server.start({"workers": 1, "datasets": {"train": {"source": source}}}) as server:
            list(RemoteDataset(server.address, "train", batch_size=4))
            print(ask_report(server.address).cache.hits)
        assert "_im" not in vars(PIL.Image.Image) and type(cv2.imread) is type(len)
    """
    assert int(run_python(script, folder=tmp_path, cwd=tmp_path)) >= 4
