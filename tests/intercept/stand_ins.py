"""Runs a test with the stand-ins installed, in a child, since they cannot be taken out again."""

import functools
import io
import os
import random
import sys
import time
import traceback
import warnings

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from loader_protocol.report import CacheReport
from loader_server.cache.memory import MemoryCache
from loader_server.cache.pixels import open_cache
from loader_server.config.model import CacheConfig
from loader_server.intercept import session
from tests.kit import encoded, picture


def installed(test):
    @functools.wraps(test)
    def in_child(*args, **kwargs):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, "The child's traceback is in the captured stderr."
            return
        try:
            warnings.simplefilter("ignore")
            torch.set_num_threads(1)  # The parent's threads are not here.
            session.install()
            test(*args, **kwargs)
            os._exit(0)
        finally:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)

    return in_child


def new_cache(size=1 << 26):
    return open_cache(CacheConfig(), MemoryCache(size))


def optimized(optimize, cache=None, counts=None):
    return session.activated(optimize, cache, counts or CacheReport())


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return type(error), str(error).partition("<")[0]


def run(optimize, function, *arguments, seed=0):
    """The result or the type of the error, the state of the generators after it, and what was sped up."""
    random.seed(seed), np.random.seed(seed), torch.default_generator.manual_seed(seed)
    session.install()
    session.sped_up.clear()
    try:
        with optimized(optimize):
            result = function(*arguments)
    except Exception as error:
        result = type(error)
    return result, (random.random(), np.random.random(), torch.rand(1).item()), set(session.sped_up)


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def settle():
    """A file is not cached in its first moments."""
    time.sleep(0.25)


def sample_files():
    """The bytes of every kind of file, sound and damaged, by name."""
    rgb = picture(45, 58)
    rgba = Image.merge("RGBA", (*rgb.split(), picture(45, 58, 1).convert("L")))
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    text.add_text("Title", "before")
    more = {"save_all": True, "append_images": [picture(45, 58, 2)]}
    files = {f"{mode}.jpg": encoded(rgb.convert(mode)) for mode in ("RGB", "L", "CMYK")}
    files |= {f"{m}.png": encoded(rgba.convert(m), "PNG") for m in ("RGB", "RGBA", "L", "LA", "1")}
    files |= {f"RGB.{kind.lower()}": encoded(rgb, kind) for kind in ("WEBP", "BMP", "GIF", "TIFF")}
    files |= {
        "444.jpg": encoded(rgb, subsampling=0, restart_marker_blocks=2),
        "progressive.jpg": encoded(rgb, progressive=True),
        "turned.jpg": encoded(rgb, exif=exif, icc_profile=b"profile"),
        "two.mpo": encoded(rgb, "MPO", **more),
        "two.png": encoded(rgb, "PNG", **more),
        "two.webp": encoded(rgb, "WEBP", **more),
        "RGBA.webp": encoded(rgba, "WEBP", exif=exif),
        "P.png": encoded(rgb.quantize(40), "PNG", pnginfo=text),
        "P4.png": encoded(rgb.quantize(9), "PNG", bits=4, transparency=2),
        "alphas.png": encoded(rgb.quantize(40), "PNG", transparency=bytes(range(40))),
        "keyed.png": encoded(rgb.convert("L"), "PNG", transparency=100),
        "deep.png": encoded(Image.fromarray(np.asarray(rgb.convert("L")).astype(np.uint16) * 251), "PNG"),
        "dot.png": encoded(rgb.resize((1, 1)), "PNG"),
        "empty.jpg": b"",
    }
    jpeg, png, late = files["RGB.jpg"], files["RGB.png"], io.BytesIO()
    PngImagePlugin.putchunk(late, b"tEXt", b"Title\0after")
    PngImagePlugin.putchunk(late, b"eXIf", exif.tobytes()[6:])
    return files | {
        "late.png": png[:-12] + late.getvalue() + png[-12:],
        "cut.jpg": jpeg[:-300],
        "cut.png": png[:-300],
        "endless.png": png[:-12],
        "early end.jpg": jpeg[:-300] + jpeg[-2:],
        "marker.jpg": jpeg[:-300] + b"\xff\xc0" + jpeg[-298:],
        "scrambled.jpg": jpeg[:-300] + bytes(range(100)) + jpeg[-200:],
        "scrambled.png": png[:-300] + bytes(100) + png[-200:],
    }


def write_files(folder):
    paths = []
    for name, data in sample_files().items():
        paths.append(folder / name)
        paths[-1].write_bytes(data)
    settle()
    return paths
