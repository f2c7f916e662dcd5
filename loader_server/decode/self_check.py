"""Decides whether `libjpeg` may be used, by comparing it with Pillow in a child process.

Its struct layouts are fixed in the code, and with a library that has others any call may end the process.
"""

import functools
import io

import numpy as np
from PIL import Image

from loader_server.decode import libjpeg
from loader_server.decode.jpeg_header import END
from loader_server.decode.whole import decode_whole
from loader_server.runtime.logs import log
from loader_server.runtime.subprocesses import passes_in_subprocess

_HEIGHT, _WIDTH = 48, 64


@functools.cache
def check_window_decoder() -> bool:
    """Whether windows can be decoded. If not, `libjpeg.AVAILABLE` becomes false and the log says so, once.

    Call it before forking workers, so that they inherit the answer.
    """
    Image.preinit()  # Workers need these imports too.
    if libjpeg.AVAILABLE and passes_in_subprocess(_agrees_with_pillow):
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


def _agrees_with_pillow() -> bool:
    """Uses every field that `libjpeg` reads or writes."""
    libjpeg.prepare()
    noise = (np.arange(_HEIGHT * _WIDTH * 3) ** 2 % 251).astype(np.uint8).reshape(_HEIGHT, _WIDTH, 3)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", subsampling=2)
    data = file.getvalue()
    for shrink in (1, 2):
        top, left, height, width = (length // shrink for length in (18, 20, 22, 36))
        window = libjpeg.decode(data, (top, left, height, width), shrink)
        expected = decode_whole(data, shrink)[top : top + height, left : left + width]
        if not np.array_equal(window[:, 2:-2], expected[:, 2:-2]):  # The sides are a margin.
            return False
    return libjpeg.is_clean(data) and not libjpeg.is_clean(data[:-200] + END)
