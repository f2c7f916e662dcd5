"""Local paths and fsspec URLs behind one interface.

Any use of a URL may start a thread. While a source opens, use one only inside `run_in_subprocess`.
"""

import errno
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import responses
from typing import Any, BinaryIO, NamedTuple, TypeVar

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.runtime.inputs.records import local_version
from loader_server.runtime.subprocesses import export_system_proxies
from loader_server.sources.storage import drivers
from loader_server.sources.storage.transient import causes, http_status, is_transient, s3_code
from loader_server.sources.storage.urls import as_sent, is_url, is_web, redact

T = TypeVar("T")
R = TypeVar("R")

_LISTING_THREADS = 8
_VERSION_KEYS = (
    "etag", "generation", "md5hash", "lastmodified", "last_modified", "mtime", "updated",
    "last-modified", "blob_id", "xet_hash",
)  # fmt: skip
_PAUSES = (0.1, 0.4, 1.0, 2.0)
"""Before further tries of a request that a busy server refused. A sample's reads are retried by the caller."""


class Entry(NamedTuple):
    is_folder: bool
    size: int
    version: str
    """Changes when the file does. Empty if the storage does not tell."""
    recent: bool = False
    """The version is a time in whole seconds, so recent that another write could leave it the same."""


class Storage:
    """Its methods raise `OSError` with an errno, whichever library is behind them."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._options = dict(options or {})
        self._systems: dict[tuple[int, str], Any] = {}

    def open(self, path: str) -> BinaryIO:
        if not is_url(path):
            return open(path, "rb")
        file: BinaryIO = self._call(path, lambda system, url: system.open(url, "rb", block_size=8 << 20))
        if cache := getattr(file, "cache", None):  # The file's later requests go through its block cache.
            fetch = cache.fetcher
            cache.fetcher = lambda start, stop: self._call(path, lambda *_: fetch(start, stop))
        return file

    def read_whole(self, path: str) -> bytes:
        """For a file that a source cannot open without, so a failure is a `ServerError`."""
        try:
            with self.open(path) as file:
                return file.read()
        except OSError as error:
            raise ServerError(f"cannot read {path}: {error.strerror}.") from None

    def holds(self, path: str) -> bool:
        """Whether the path leads into an archive that this storage stands for."""
        return False

    def members(self, folder: str) -> list[str]:
        """The names in a folder that it `holds`. A folder's ends in a slash."""
        raise NotImplementedError

    def read(self, path: str) -> bytes:
        """Of a path that is no URL."""
        with open(path, "rb", buffering=0) as file:
            return file.read()

    def local_version(self, path: str) -> bytes:
        return local_version(path)

    def fetch(self, url: str, span: range | None = None) -> tuple[bytes, Entry | None]:
        """The bytes, and the entry of the version that they are from if the answer tells it."""
        if drivers.reports_version(url):
            data, info = self._call(url, lambda system, url: drivers.get(system, url, span), ())
            return data, _entry(info)
        limits = {"start": span.start, "end": span.stop} if span else {}
        return bytes(self._call(url, lambda system, url: system.cat_file(url, **limits), ())), None

    def entry(self, path: str) -> Entry:
        if not is_url(path):
            stat = os.stat(path)
            return Entry(os.path.isdir(path), stat.st_size, f"{stat.st_mtime_ns}:{stat.st_ctime_ns}")
        if is_web(path):
            return _entry(self._call(path, drivers.web_info))
        return _entry(self._call(path, lambda system, url: system.info(url, **drivers.uncached(url, "info"))))

    def entries(self, url: str, timeout: float | None = None) -> dict[str, Entry]:
        """What is directly in a remote folder, by name as a URL spells it."""

        def list_folder(system: Any, url: str) -> dict[str, Entry]:
            own = system._strip_protocol(url).rstrip("/")
            limit = {"timeout": timeout} if timeout and system.async_impl else {}
            infos = system.ls(url, detail=True, **limit, **drivers.uncached(url, "ls"))
            listed = {info["name"].rstrip("/"): info for info in infos}
            return {path.rpartition("/")[2]: _entry(info) for path, info in listed.items() if path != own}

        return self._call(url, list_folder)

    def glob(self, pattern: str) -> list[str]:
        def match(system: Any, pattern: str) -> list[str]:
            # What the file system strips (the scheme, and for some the host) is put back as it was typed.
            start = pattern.removesuffix(system._strip_protocol(pattern))
            return [start + path for path in system.glob(pattern)]

        return self._call(pattern, match)

    def _call(self, url: str, request: Callable[[Any, str], T], pauses: tuple[float, ...] = _PAUSES) -> T:
        try:
            return request(self._system(url), as_sent(url))
        except ServerError:
            raise
        except Exception as error:
            status = next(filter(None, map(http_status, causes(error))), 0)
            failure = OSError(*_explain(error, status), url)
        if not pauses or not (status in (408, 429) or status >= 500):
            raise failure
        time.sleep(pauses[0])
        return self._call(url, request, pauses[1:])

    def _system(self, url: str) -> Any:
        key = os.getpid(), "http" if is_web(url) else "/".join(url.split("/", 3)[:3])
        with _connecting.setdefault(os.getpid(), threading.Lock()):  # Or each thread would make a client.
            if key not in self._systems:
                self._systems[key] = _connect(url, self._options)
        return self._systems[key]


_connecting: dict[int, threading.Lock] = {}


def each(
    work: Callable[[T], R], items: Iterable[T], remote: bool, threads: int = _LISTING_THREADS
) -> Iterator[R]:
    """`map`, with several remote requests under way at once."""
    if not remote:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def import_driver(url: str) -> None:
    """Import what reads this URL. That starts no thread, and workers then share the modules."""
    export_system_proxies()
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
        options = drivers.with_defaults(url, options)
        return fsspec.core.url_to_fs(url.partition("//")[0] + "//" if is_web(url) else url, **options)[0]
    except TypeError as error:
        raise ServerError(f"the storage_options do not suit {url}: {error}.") from None


def _explain(error: Exception, status: int) -> tuple[int, str]:
    """An errno and a reason. Only an object that is missing, or forbidden to valid credentials, is bad."""
    code = next(filter(None, map(s3_code, causes(error))), "")
    if status in (404, 410) or (
        isinstance(error, FileNotFoundError) and not status and not is_transient(error)
    ):
        return errno.ENOENT, os.strerror(errno.ENOENT)
    forbidden = code == "AccessDenied" or (isinstance(error, PermissionError) and not status)
    if forbidden and not is_transient(error):
        return errno.EACCES, redact(f"Permission denied: {error}")
    if status:  # A web server answers 403 to a signature that has expired.
        reason = f"HTTP {status} {responses.get(status, '')}".rstrip()
        detail = f", {code}" if code[:1].isalpha() else ""  # Some codes only repeat the status.
        return errno.ERANGE if status == 416 else errno.EIO, reason + detail
    # fsspec calls a web server that it cannot reach a missing file.
    cause = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
    return errno.EIO, redact(f"{type(cause).__name__}: {cause}")


def _entry(info: Mapping[str, Any]) -> Entry:
    lowered = {key.lower(): value for key, value in info.items()}
    version = next((digest(lowered[key]) for key in _VERSION_KEYS if lowered.get(key)), "")
    return Entry(info["type"] == "directory", info.get("size") or 0, version, bool(info.get("recent")))
