"""Local paths and fsspec URLs behind one face.

Any use of a URL may start a thread. While a source opens, use one only inside `aside`.
"""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, TypeVar

from loader_protocol.hashing import digest
from loader_server.errors import ServerError

T = TypeVar("T")
R = TypeVar("R")

_LISTING_THREADS = 8
_VERSION_KEYS = ("etag", "generation", "md5hash", "lastmodified", "last_modified", "mtime", "updated")


def is_url(path: str) -> bool:
    return "://" in path


class Entry(NamedTuple):
    is_folder: bool
    size: int
    version: str
    """Changes when the file does, as far as the storage tells."""


class Storage:
    """Its methods raise `OSError` with an errno, whichever library is behind them."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._options = {"use_listings_cache": False, **(options or {})}
        self._systems: dict[tuple[int, str], Any] = {}

    def open(self, path: str) -> BinaryIO:
        if not is_url(path):
            return open(path, "rb")
        with self._system(path) as system:
            file: BinaryIO = system.open(path, "rb", block_size=8 << 20)
        return file

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        with self._system(url) as system:
            return bytes(system.cat_file(url, start=start, end=stop))

    def entry(self, path: str) -> Entry:
        if not is_url(path):
            stat = os.stat(path)
            return Entry(os.path.isdir(path), stat.st_size, f"{stat.st_mtime_ns}:{stat.st_ctime_ns}")
        with self._system(path) as system:
            return _entry(system.info(path))

    def entries(self, url: str) -> dict[str, Entry]:
        """What is directly in a remote folder, by name."""
        with self._system(url) as system:
            own = system._strip_protocol(url).rstrip("/")
            listed = {info["name"].rstrip("/"): info for info in system.ls(url, detail=True)}
        return {path.rpartition("/")[2]: _entry(info) for path, info in listed.items() if path != own}

    def glob(self, pattern: str) -> list[str]:
        with self._system(pattern) as system:
            own, found = system._strip_protocol(pattern), system.glob(pattern)
        # What the file system strips (the scheme, and for some the host) is put back as it was typed.
        return [pattern.removesuffix(own) + path for path in found]

    @contextmanager
    def _system(self, url: str) -> Iterator[Any]:
        key = os.getpid(), "/".join(url.split("/", 3)[:3])
        try:
            if key not in self._systems:
                self._systems[key] = _connect(url, self._options)
            yield self._systems[key]
        except FileNotFoundError:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
        except PermissionError as error:
            raise OSError(errno.EACCES, f"Permission denied: {error}", url) from None
        except ServerError:
            raise
        except Exception as error:  # Each library has its own, and none of them says that the sample is bad.
            raise OSError(errno.EIO, f"{type(error).__name__}: {error}", url) from None


def each(work: Callable[[T], R], items: Iterable[T], remote: bool) -> Iterator[R]:
    """`map`, with several remote requests under way at once."""
    if not remote:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(_LISTING_THREADS)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def import_driver(url: str) -> None:
    """Import what reads this URL. That starts no thread, and loaders then share the modules."""
    scheme = url.partition("://")[0]
    if "::" in scheme:
        raise ServerError(f"{url} is a chained URL. Name the storage itself; cache.dir keeps local copies.")
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ServerError(
            f"{url} needs fsspec and its driver: pip install 'loader-server[remote]'. {error}."
        ) from None
    except ValueError:
        raise ServerError(f"{url}: fsspec knows no scheme {scheme!r}.") from None


def _connect(url: str, options: Mapping[str, Any]) -> Any:
    import_driver(url)
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, **options)[0]
    except TypeError as error:
        raise ServerError(f"the storage_options do not suit {url}: {error}.") from None


def _entry(info: Mapping[str, Any]) -> Entry:
    facts = {key.lower(): value for key, value in info.items()}
    known = next((facts[key] for key in _VERSION_KEYS if facts.get(key)), None)
    # With nothing to go by, the file counts as new each time.
    version = digest(known) if known else os.urandom(8).hex()
    return Entry(info["type"] == "directory", info.get("size") or 0, version)
