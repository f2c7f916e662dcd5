"""Loads a still WebP for Pillow as a lazy image. Pillow's decoder has had all of the file since it was opened."""

import marshal
import time
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from loader_server.cache.entries import Key
from loader_server.intercept.cached import CachedImage, find_bytes, keep_bytes, note_key
from loader_server.intercept.image import Pending, blank, make_lazy
from loader_server.intercept.session import current, sped_up
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded, ImageReader


def load_webp_lazily(image: Any, key: Key | None) -> bool:
    """Leaves the image as Pillow's `load` would, or else untouched. The note on a sound file is its duration."""
    decoder, (width, height), mode = image._decoder, image.size, image.mode

    def decode() -> tuple[ImageReader, int]:
        current.counts.misses += 1
        data, duration = decoder.get_next()
        pixels: Any = np.frombuffer(data, np.uint8).reshape(height, width, 4)
        return Decoded(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB) if mode == "RGB" else pixels), duration

    make: ImageReader | Callable[[], ImageReader]
    began = time.thread_time()
    if key and (note := find_bytes(note_key(key), bytes)):
        make, duration = lambda: decode()[0], marshal.loads(note)
    else:
        try:
            make, duration = decode()
        except Exception:
            decoder.reset()
            return False
        if key:
            keep_bytes(note_key(key), time.thread_time() - began, marshal.dumps(duration))
    source = CachedImage(key, height, width, make, time.thread_time() - began)
    make_lazy(image, Pending(LazyImage.of(source), blank(mode), source, key))
    image.info.update(timestamp=0, duration=duration)
    if image.fp and image._exclusive_fp:
        image.fp.close()
    image.fp, image._decoder, image.readonly, image._WebPImageFile__loaded = None, None, 0, 0
    sped_up["Image.open"] += 1
    return True
