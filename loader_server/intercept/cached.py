"""How the stand-ins use the pixel cache: keys for files and bytes, and reads that are checked afterwards."""

import io
import os
import stat
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import xxhash

from loader_server.cache.entries import Key
from loader_server.cache.pixels import PixelCache
from loader_server.intercept.session import current
from loader_server.runtime.inputs.reads import note_unread
from loader_server.runtime.inputs.records import is_being_written, local_version
from loader_server.sample.reader import Decoded, DecodedOnce, ImageReader, Pixels, Region

T = TypeVar("T")

_WORDS = struct.Struct("QQ")
_NOTE = 0x9E3779B97F4A7C15
encoded_sizes: deque[int] = deque(maxlen=8)
"""Of what the user's code has just encoded. Compression as an augmentation would fill the cache with junk."""


class _Inside(threading.local):
    """The context of our own decoding and resizing, in which stand-ins pass calls through.

    It is also a lock, since the decoder and the resizer reuse buffers, and the user's code may have threads.
    """

    depth = 0
    _lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        self._lock.release()


inside = _Inside()


def is_active() -> bool:
    return current.optimize != "none" and not inside.depth


def key_of(identity: int, decoder: object) -> Key:
    """`decoder` stands for the library, its version and its flags."""
    return step_key(divmod(identity, 1 << 64), decoder)


def note_key(key: Key) -> Key:
    """For what is known of the file with this key, apart from its pixels. Only a sound file has a note."""
    return key[0], key[1] ^ _NOTE


def step_key(key: Key, step: object) -> Key:
    """For what a step makes of the entry with this key."""
    return divmod(xxhash.xxh3_128_intdigest(_WORDS.pack(*key) + repr(step).encode()), 1 << 64)


def open_regular(path: Any) -> io.BufferedReader | None:
    """Python's own `open` also shows what a sample depends on. Opening a pipe would disturb its writer."""
    try:
        return open(path, "rb") if os.path.isfile(path) else None
    except OSError:
        return None


def file_identity(file: Any) -> int | None:
    """A hash of the version of an ordinary open file that has a name."""
    raw = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is not io.FileIO or isinstance(raw.name, int):
        return None
    return path_identity(raw.name, os.fstat(raw.fileno()))


def path_identity(path: Any, status: os.stat_result) -> int | None:
    if not (stat.S_ISREG(status.st_mode) and status.st_nlink):
        return None
    name = os.fsdecode(path)
    return xxhash.xxh3_128_intdigest(local_version(name if name[0] == "/" else os.path.abspath(name), status))


def leave_unread(file: Any) -> None:
    """Say that the rest of an ordinary file will not be read, since the cache answers for it."""
    note_unread(os.fstat(file.fileno()).st_size - getattr(file, "raw", file).tell())


def is_settled(file: Any) -> bool:
    """A new file may be a temporary one, and may change again within one tick of its time stamps."""
    return not is_being_written(file.name)


def bytes_identity(data: Any) -> int | None:
    return None if len(data) in encoded_sizes else xxhash.xxh3_128_intdigest(data)


class CachedImage(ImageReader):
    """Pixels from the cache where they are there. What `read` gives may be a view of it, so go through `use`."""

    def __init__(
        self,
        key: Key | None,
        height: int,
        width: int,
        make: ImageReader | Callable[[], ImageReader],
        seconds: float = 0.0,
    ) -> None:
        """`seconds` is what making a reader has taken so far. The disk tier weighs its reads against that."""
        self.seconds = seconds
        self.height, self.width = height, width
        self._key, self._cache = key, current.cache if key else None
        self._made = make
        self._keep = True
        self._uses = 0

    def use(self, compute: Callable[[], T], keep: bool = True) -> T:
        """`compute` reads these pixels, and gives no view of them. It runs again if the cache shrank meanwhile."""
        with inside:
            self._keep = keep
            self._uses += 1
            if self._cache and (result := _checked(self._cache, compute)) is not None:
                return result
            self._cache = None
            return compute()

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        return self._reader().read(region)

    def _reader(self) -> ImageReader:
        if not (self._cache and self._key):
            return self._original()
        if callable(self._made) and (found := self._cache.find(self._key, self._original)):
            current.counts.hits += self._uses == 1
            return found
        original = self._original()
        return self._cache.caching(self._key, original, self.seconds) if self._keep else original

    def _original(self) -> ImageReader:
        """One crop decodes only its window. With a second, more are likely to come."""
        if callable(self._made):
            began = time.thread_time()
            self._made = self._made()
            self.seconds += time.thread_time() - began
        if self._uses > 1 and not isinstance(self._made, DecodedOnce | Decoded):
            self._made = DecodedOnce(self._made)
        return self._made


def _checked(cache: PixelCache, compute: Callable[[], T]) -> T | None:
    """None if memory was given back meanwhile, since `compute` may then have read anything."""
    layout = cache.layout
    try:
        result = compute()
    except Exception:
        if layout == cache.layout:
            raise
    return result if layout == cache.layout else None


def find_bytes(key: Key, parse: Callable[[Pixels], T]) -> T | None:
    """What `parse` makes of bytes that `keep_bytes` kept. It must give no view of them."""
    if not (cache := current.cache):
        return None
    with inside:
        return _checked(cache, lambda: None if (kept := cache.find_bytes(key)) is None else parse(kept))


def keep_bytes(key: Key, seconds: float, *parts: Any) -> None:
    """Having them saves `seconds`."""
    if current.cache:
        with inside:
            current.cache.keep_bytes(key, seconds, *parts)
