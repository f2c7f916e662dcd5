"""What differs between stores: their options, and the requests whose answer tells an object's version.

fsspec has no call for those. Each takes fsspec's file system, and answers in the form of its `info`.
"""

from collections.abc import Mapping
from datetime import timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from loader_server.errors import ServerError
from loader_server.sources.storage.urls import is_s3, is_web

Info = dict[str, Any]

_CONNECTIONS = 64
"""Enough for a worker's images and masks together."""


def reports_version(url: str) -> bool:
    return is_s3(url) or is_web(url)


def with_defaults(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's `storage_options`, over those that suit many small reads."""
    merged = {"use_listings_cache": False, **options}
    if is_s3(url):
        merged["config_kwargs"] = {"max_pool_connections": _CONNECTIONS, **options.get("config_kwargs", {})}
    elif is_web(url):
        merged["encoded"] = True
        merged["client_kwargs"] = {"requote_redirect_url": False, **options.get("client_kwargs", {})}
    return merged


def uncached(url: str, call: Literal["info", "ls"]) -> dict[str, bool]:
    """Hugging Face's driver ignores `use_listings_cache`, and a fresh `info` has a version only if expanded."""
    return {"refresh": True, "expand_info": call == "info"} if url.startswith("hf://") else {}


def get(system: Any, url: str, span: range | None) -> tuple[bytes, Info]:
    """One GET, of the object or of a span of it."""
    from fsspec.asyn import sync

    byte_range = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
    answer: tuple[bytes, Info] = sync(system.loop, _s3 if is_s3(url) else _web, system, url, byte_range)
    return answer


def web_info(system: Any, url: str) -> Info:
    from fsspec.asyn import sync

    return dict(sync(system.loop, _web_info, system, url))


async def _s3(system: Any, url: str, byte_range: dict[str, str]) -> tuple[bytes, Info]:
    bucket, key, version = system.split_path(url)
    options = {**system.req_kw, **byte_range, **({"VersionId": version} if version else {})}
    answer = await system._call_s3("get_object", Bucket=bucket, Key=key, **options)
    try:
        data = await answer["Body"].read()
    finally:
        answer["Body"].close()
    return data, {**answer, "type": "file", "size": _size(answer.get("ContentRange"), len(data))}


async def _web(system: Any, url: str, byte_range: dict[str, str]) -> tuple[bytes, Info]:
    async with await _request(system, "GET", url, byte_range) as answer:
        answer.raise_for_status()
        if byte_range and answer.status != 206:
            raise ServerError("is on a server that does not answer range requests. Copy the shard elsewhere.")
        return await answer.read(), _info_of(answer.headers)


async def _web_info(system: Any, url: str) -> Info:
    async with await _request(system, "HEAD", url, {}) as answer:
        if answer.ok and "Content-Length" in answer.headers:
            return _info_of(answer.headers)
    async with await _request(system, "GET", url, {}) as answer:  # A URL may be signed for GET alone.
        answer.raise_for_status()
        return _info_of(answer.headers)


async def _request(system: Any, method: str, url: str, headers: dict[str, str]) -> Any:
    # A compressed answer has another size and another ETag.
    headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
    session = await system.set_session()
    return await session.request(method, system.encode_url(url), **{**system.kwargs, "headers": headers})


def _info_of(headers: Mapping[str, str]) -> Info:
    size = _size(headers.get("Content-Range"), int(headers.get("Content-Length", 0)))
    versions = {key: headers.get(key) for key in ("ETag", "Last-Modified")}
    return {**versions, "type": "file", "size": size, "recent": "ETag" not in headers and _is_recent(headers)}


def _is_recent(headers: Mapping[str, str]) -> bool:
    try:
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
    except (KeyError, TypeError, ValueError):
        return False
    return abs(age) <= timedelta(seconds=1)


def _size(content_range: str | None, length: int) -> int:
    total = (content_range or "").rpartition("/")[2]
    return int(total) if total.isdigit() else length
