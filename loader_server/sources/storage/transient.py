"""Tells a transient error, which is retried and never makes a sample bad, from a permanent one.

Libraries' errors are known by their names and attributes, so none of the libraries is imported.
"""

import errno
import re
from collections.abc import Iterator
from urllib.error import URLError

_PERMANENT_ERRNOS = frozenset({
    errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG,
    errno.EINVAL,  # A seek to the offset that a damaged header gives.
})  # fmt: skip
_TRANSIENT_STATUSES = frozenset({401, 408, 425, 429, *range(500, 600)})
"""401 is the answer to a token that has expired."""
_TRANSIENT_S3_CODES = frozenset({
    "ExpiredToken", "ExpiredTokenException", "InvalidAccessKeyId", "InvalidToken", "RequestExpired",
    "RequestTimeTooSkewed", "RequestTimeout", "Throttling", "ThrottlingException", "TokenRefreshRequired",
    "400",  # The answer to a HEAD has no body, so this is all that it says of an expired token.
})  # fmt: skip
_TRANSIENT_CLASSES = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "botocore": {
        "ConnectionError", "CredentialRetrievalError", "HTTPClientError", "IncompleteReadError",
        "NoCredentialsError", "SSOError", "TokenRetrievalError",
    },
    "builtins": {"ConnectionError", "MemoryError", "TimeoutError"},
    "asyncio": {"IncompleteReadError", "TimeoutError"},
    "concurrent": {"TimeoutError"},
    "google": {"RefreshError", "TransportError"},
    "http": {"BadStatusLine", "IncompleteRead"},
    "httpx": {"NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"},
    "requests": {"ChunkedEncodingError", "ConnectionError", "RetryError", "Timeout"},
    "urllib3": {"MaxRetryError", "ProtocolError", "ProxyError", "SSLError", "TimeoutError"},
}  # fmt: skip
_TRANSIENT_CLASSES["httpx2"] = _TRANSIENT_CLASSES["httpx"]
_EXPIRED = re.compile(r"\b(token|request|signature|credentials?) (has |have |is |are )?expired", re.I)
_MALFORMED_URL = ("unknown url type", "no host given")


def is_transient(error: BaseException) -> bool:
    """Whether this error, or one that it wraps, is transient. The outermost answer of a server settles it."""
    for link in causes(error):
        if s3_code(link) in _TRANSIENT_S3_CODES:
            return True
        if status := http_status(link):
            return status in _TRANSIENT_STATUSES or (status in (400, 403) and _says_expired(link))
        if _is_transient_itself(link):
            return True
    return False


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps, from the outside in."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__context__ if link.__cause__ is None else link.__cause__


def http_status(error: BaseException) -> int | None:
    """The status of the failed request that this very error reports."""
    response = _attribute(error, "response")
    if isinstance(response, dict):
        found = [_item(response, "ResponseMetadata", "HTTPStatusCode")]
    else:
        found = [_attribute(holder, key) for holder in (error, response) for key in ("status", "status_code")]
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def s3_code(error: BaseException) -> str:
    """botocore's name for the failure, such as "AccessDenied". Empty for other errors."""
    return str(_item(_attribute(error, "response"), "Error", "Code") or "")


def _is_transient_itself(error: BaseException) -> bool:
    for kind in type(error).__mro__:
        if kind.__name__ in _TRANSIENT_CLASSES.get(kind.__module__.partition(".")[0], ()):
            return True
    if isinstance(error, URLError):
        no_file = isinstance(error.reason, FileNotFoundError | IsADirectoryError)
        return not no_file and not str(error.reason).startswith(_MALFORMED_URL)
    if isinstance(error, OSError) and isinstance(error.errno, int):  # Pillow's, for damaged files, have none.
        return error.errno not in _PERMANENT_ERRNOS
    return isinstance(error, PermissionError) and _says_expired(error)


def _says_expired(error: BaseException) -> bool:
    return bool(_EXPIRED.search(f"{error} {_attribute(_attribute(error, 'response'), 'text')}"))


def _attribute(holder: object, name: str) -> object:
    try:
        return getattr(holder, name)
    except Exception:  # It may be a property that raises anything.
        return None


def _item(holder: object, *keys: str) -> object:
    for key in keys:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder
