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
from loader_server.decode.whole import decode_whole
from loader_server.runtime.logs import log
from loader_server.runtime.shared_memory import shared_zeros

_SECONDS = 20
_HEIGHT, _WIDTH = 48, 64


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
        "The window decoder %s, so JPEGs are decoded whole. The pixels are the "
        "same, but crops are slower. Install Pillow's own wheel, in a version as old as this loader-server.",
        cause,
    )
    libjpeg.AVAILABLE = False
    return False


def _passes_in_child() -> bool:
    """The answer comes by shared memory, since a program that ignores SIGCHLD gets no exit status."""
    Image.preinit()  # Workers need these imports too.
    passed = shared_zeros((1,), np.bool_)
    with contextlib.suppress(OSError):
        if (child := os.fork()) == 0:
            try:
                _die_quietly()
                passed[0] = _agrees_with_pillow()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    return bool(passed[0])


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
        expected = decode_whole(data, shrink)[top : top + height, left : left + width]
        if not np.array_equal(window[:, 2:-2, :3], expected[:, 2:-2]):  # The sides are a margin.
            return False
    return libjpeg.is_clean(data) and not libjpeg.is_clean(data[:-200] + END)
