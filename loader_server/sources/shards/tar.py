"""WebDataset shards: tar files in which the members with one key make a sample."""

import json
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, cast

from loader_server.config.fields import Location, OneOrMore
from loader_server.sources.shards.index import FlatCopy, ShardIndex
from loader_server.sources.shards.source import MAX_IMAGE_BYTES, ShardedSpec
from loader_server.sources.storage.listing import is_image, is_junk

_LABEL_EXTENSIONS = ("cls", "class", "label")
_MAX_LABEL_BYTES = 16 << 20


@dataclass
class _Sample:
    key: str
    extensions: set[str] = field(default_factory=set)
    image: str = ""
    place: tuple[int, int] = (0, 0)
    label: Any = None


class TarSpec(ShardedSpec):
    paths_key = "shards"
    suffixes = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

    type: Literal["tar"]
    shards: OneOrMore[Location]
    image: str | None = None
    """The extension of the image, where a sample has several."""
    label: str | None = None
    """The extension of the label, or `json.FIELD`."""

    def scan(self, file: BinaryIO, copy: FlatCopy) -> ShardIndex:
        try:
            tar = tarfile.open(fileobj=file, mode="r:*", encoding="utf-8")  # noqa: SIM115
        except (tarfile.TarError, EOFError, zlib.error):
            raise ValueError("is not a tar file, plain or packed by gzip, bzip2 or xz. Unpack it.") from None
        index = ShardIndex(copied=tar.fileobj is not file)
        try:
            samples = self._samples(tar, copy if index.copied else None)
            _check_end(tar)
        except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"is cut short or damaged ({error}). Fetch or write it again.") from None
        for sample in samples:
            has = ", ".join(sorted(sample.extensions))
            if sample.image and self.labels and self.label and sample.label is None:
                raise ValueError(f"has no {self.label} for {sample.key}, whose members are: {has}.")
            if sample.image:
                index.add(sample.image, sample.place, sample.label)
            elif sample.label is not None or any(is_image(f".{each}") for each in sample.extensions):
                raise ValueError(
                    f"has no {self.image or 'image'} for {sample.key}, whose members are: {has}."
                )
        return index

    def _samples(self, tar: tarfile.TarFile, copy: FlatCopy | None) -> list[_Sample]:
        samples: list[_Sample] = []
        by_key: dict[str, _Sample] = {}  # `tar cf` of a folder does not keep a sample's members together.
        wanted = self.image.lower().lstrip(".") if self.image else None
        for name, key, extension, member in _members(tar):
            if key not in by_key or extension in by_key[key].extensions:
                samples.append(_Sample(key))
                by_key[key] = samples[-1]
            sample = by_key[key]
            sample.extensions.add(extension)
            if extension == wanted or (wanted is None and is_image(name)):
                if sample.image:
                    raise ValueError(
                        f"has two images with the key {key}: {sample.image} and {name}. A key ends at the first "
                        f"dot of the file's name. Choose one with `image: {extension}`, or rename them."
                    )
                member = _checked(member, MAX_IMAGE_BYTES)
                sample.image = name
                sample.place = copy.add(_content(tar, member)) if copy else (member.offset_data, member.size)
            elif (fields := self._label_fields(extension)) is not None:
                sample.label = _label(name, _content(tar, _checked(member, _MAX_LABEL_BYTES)), fields)
        return samples

    def _label_fields(self, extension: str) -> list[str] | None:
        """None unless this member holds the label, and else the way to it inside the member."""
        if not self.labels or not self.label:
            return [] if self.labels and extension in _LABEL_EXTENSIONS else None
        wanted = self.label.lstrip(".")
        if extension.endswith("json") and wanted.lower().startswith(f"{extension}."):
            return wanted[len(extension) + 1 :].split(".")
        return [] if wanted.lower() == extension else None


def _members(tar: tarfile.TarFile) -> Iterator[tuple[str, str, str, tarfile.TarInfo]]:
    stored: dict[str, tarfile.TarInfo] = {}
    for member in tar:
        # tar writes a file's second hard link as a link to the first.
        stored[member.name] = stored.get(member.linkname, member) if member.islnk() else member
        name = posixpath.normpath(member.name).lstrip("/")
        folder, slash, file = name.rpartition("/")
        stem, dot, extension = file.partition(".")
        if dot and not member.isdir() and not any(map(is_junk, name.split("/"))):
            yield name, folder + slash + stem, extension.lower(), stored[member.name]


def _checked(member: tarfile.TarInfo, most: int) -> tarfile.TarInfo:
    name = member.name
    if not member.isreg() or member.issparse():
        raise ValueError(f"holds {name} as a link or a sparse file. Write it with `tar --dereference`.")
    if member.size > most:
        raise ValueError(f"holds {name}, which is larger than the {most >> 20:,} MiB that it may have.")
    return member


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = cast(BinaryIO, tar.fileobj)
    stream.seek(member.offset_data)
    if len(data := stream.read(member.size)) < member.size:
        raise EOFError(f"it ends inside {member.name}")
    return data


def _label(name: str, data: bytes, fields: list[str]) -> Any:
    try:
        value: Any = data.decode("utf-8-sig")
        if name.lower().endswith("json"):
            value = json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"holds the label {name}, which is not text or JSON in UTF-8.") from None
    for key in fields:
        if not isinstance(value, dict) or key not in value:
            raise ValueError(f"holds {name}, which has no field {key!r}: {value!r:.200}")
        value = value[key]
    return value


def _check_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a broken header for the end of the archive, which would lose the rest in silence."""
    stream = cast(BinaryIO, tar.fileobj)
    if stream.tell() != tar.offset + tarfile.BLOCKSIZE:
        raise EOFError("it has no end marker")
    while block := stream.read(1 << 20):
        if block.strip(b"\0"):
            raise EOFError(f"there is no valid header at byte {tar.offset:,}, but more data")
