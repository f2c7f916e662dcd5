"""`cv2.imread` and `cv2.imdecode`, from the cache."""

import functools
from typing import Any

import cv2
import xxhash

from loader_server.intercept.array_decoders import decoded
from loader_server.intercept.cached import encoded_sizes
from loader_server.intercept.patching import Function, rebind


def install() -> None:
    build = xxhash.xxh3_64_hexdigest(cv2.getBuildInformation().encode())  # Wheels of one version differ.
    rebind(cv2, "imread", functools.partial(_decode, build, "filename"))
    rebind(cv2, "imdecode", functools.partial(_decode, build, "buf"))
    rebind(cv2, "imencode", _encode)


def _decode(build: str, first: str, original: Function, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip((first, "flags", "dst"), args, strict=False)) | kwargs
    source, flags = named.get(first), named.get("flags")
    usual = len(named) == len(args) + len(kwargs) and named.keys() <= {first, "flags"}
    if not (usual and isinstance(flags, int | None)):
        return original(*args, **kwargs)
    facts = build, flags, len(named), getattr(source, "shape", None)
    return decoded(f"cv2.{original.__name__}", source, facts, lambda: original(*args, **kwargs))


def _encode(original: Function, *args: Any, **kwargs: Any) -> Any:
    done, data = original(*args, **kwargs)
    if done:
        encoded_sizes.append(data.size)
    return done, data
