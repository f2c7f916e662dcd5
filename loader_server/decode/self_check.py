"""Decides whether `libjpeg` may be used, by comparing it with Pillow in a child process.

Its struct layouts are fixed in the code, and with a library that has others any call may end the process.
"""

import contextlib
import faulthandler
import functools
import io
import os
import resource
import signal

import numpy as np
from PIL import Image

from loader_server.decode import libjpeg
from loader_server.decode.jpeg_header import END
from loader_server.runtime.logs import log
from loader_server.sample.reader import Pixels

_SECONDS = 20
_HEIGHT, _WIDTH = 48, 64
_PASSED = b"y"


@functools.cache
def check_window_decoder() -> bool:
    """Whether windows can be decoded. If not, `libjpeg.AVAILABLE` becomes false and the log says so, once.

    Call it before forking workers, so that they inherit the answer.
    """
    if libjpeg.AVAILABLE and _passes_in_child():
        libjpeg.prepare()
        return True
    cause = "failed its comparison with Pillow" if libjpeg.AVAILABLE else "needs Pillow's libjpeg-turbo"
    log.warning(
        "The window decoder %s, so JPEGs are decoded whole and the tile store is not used. The pixels are the "
        "same, but crops are slower. Install Pillow's own wheel, in a version as old as this loader-server.",
        cause,
    )
    libjpeg.AVAILABLE = False
    return False


def _passes_in_child() -> bool:
    """The answer comes by pipe, since a program that ignores SIGCHLD gets no exit status."""
    Image.preinit()  # Workers need these imports too.
    reading, writing = os.pipe()
    with open(reading, "rb") as answer:
        with open(writing, "wb", buffering=0) as pipe:
            try:
                child = os.fork()
            except OSError:
                return False
            if not child:
                try:
                    _die_quietly()
                    if _agrees_with_pillow():
                        pipe.write(_PASSED)
                finally:
                    os._exit(0)
        passed = answer.read(1) == _PASSED
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    return passed


def _die_quietly() -> None:
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS)


def _agrees_with_pillow() -> bool:
    """Uses every field that `libjpeg` reads or writes."""
    libjpeg.prepare()
    noise = (np.arange(_HEIGHT * _WIDTH * 3) ** 2 % 251).astype(np.uint8).reshape(_HEIGHT, _WIDTH, 3)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", subsampling=2)
    data = file.getvalue()
    for shrink, channels in ((1, 3), (1, 4), (2, 3)):
        top, left, height, width = (length // shrink for length in (18, 20, 22, 36))
        window = libjpeg.decode(data, (top, left, height, width), shrink, channels)
        expected = _by_pillow(data, shrink)[top : top + height, left : left + width]
        if not np.array_equal(window[:, 2:-2, :3], expected[:, 2:-2]):  # The sides are a margin.
            return False
    wider = libjpeg.add_restarts(data, 3, _WIDTH + 32)
    return (
        wider is not None
        and b"\xff\xdd\x00\x04\x00\x03" in wider  # The restart interval.
        and _by_pillow(wider, 1).shape[1] == _WIDTH + 32
        and np.array_equal(_by_pillow(wider, 1)[:, : _WIDTH - 2], _by_pillow(data, 1)[:, :-2])
        and libjpeg.is_clean(data)
        and not libjpeg.is_clean(data[:-200] + END)
    )


def _by_pillow(data: bytes, shrink: int) -> Pixels:
    image = Image.open(io.BytesIO(data))
    image.draft(None, (image.width // shrink, image.height // shrink))
    return np.asarray(image)
