"""The files in a zip or a tar: where each lies, and how its bytes are unpacked."""

import lzma
import posixpath
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Self, cast

from loader_server.errors import BadSample
from loader_server.sources.shards.index import MAX_FILE_BYTES, FlatCopy, ShardIndex

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
NOWHERE = (-1, 0)
"""The place of a member that has no bytes to serve: a link that leads out, a device, or a huge file."""

_LOCAL_HEADER = struct.Struct("<4s4xH16xHH")
_IS_UTF_8, _IS_ENCRYPTED, _UNICODE_PATH = 0x800, 0x1, 0x7075
_PLAIN_FILE = re.compile(rb".{124}([0-7]{11})[\0 ].{12}([0-7]{6})\0 0.{188}\0.{166}", re.DOTALL)
"""A tar header with a size and a checksum as they are usually written, the type of a file, and no name prefix."""


class _Header(tarfile.TarInfo):
    """Reads only a plain file's name and size. Its other fields would take most of the time of an index."""

    __slots__ = ()

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        found = _PLAIN_FILE.fullmatch(buf)
        # The checksum counts its own eight bytes as spaces.
        checksum = sum(buf.translate(None, b"\0")) - sum(buf[148:156]) + 8 * ord(" ")
        if not found or int(found[2], 8) != checksum:
            return super().frombuf(buf, encoding, errors)
        header = cls(buf[:100].partition(b"\0")[0].decode(encoding, errors))
        header.size = int(found[1], 8)
        return header


@contextmanager
def opened_tar(file: BinaryIO) -> Iterator[tarfile.TarFile]:
    """Raises `ValueError` with the rest of a sentence that starts with the file's path."""
    try:
        tar = tarfile.open(fileobj=file, mode="r:*", encoding="utf-8", tarinfo=_Header)  # noqa: SIM115
    except (tarfile.TarError, EOFError, zlib.error):
        raise ValueError("is not a tar file, plain or packed by gzip, bzip2 or xz. Unpack it.") from None
    try:
        yield tar
        _check_end(tar)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"is cut short or damaged ({error}). Fetch or write it again.") from None


def read_member(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = cast(BinaryIO, tar.fileobj)
    stream.seek(member.offset_data)
    if len(data := stream.read(member.size)) < member.size:
        raise EOFError(f"it ends inside {member.name}")
    return data


def _check_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a broken header for the end of the archive, which would lose the rest in silence."""
    stream = cast(BinaryIO, tar.fileobj)
    if stream.tell() != tar.offset + tarfile.BLOCKSIZE:
        raise EOFError("it has no end marker")
    while block := stream.read(1 << 20):
        if block.strip(b"\0"):
            raise EOFError(f"there is no valid header at byte {tar.offset:,}, but more data")


def _plain(name: str, is_folder: bool = False) -> str:
    return posixpath.normpath(f"/{name.lstrip('/')}")[1:] + "/" * is_folder


def index_tar(file: BinaryIO, copy: FlatCopy) -> ShardIndex:
    """Every member. A folder's name ends in a slash."""
    links: dict[int, str] = {}
    with opened_tar(file) as tar:
        index = ShardIndex(copied=tar.fileobj is not file)
        for member in tar:
            place = NOWHERE
            if member.isreg() and not member.issparse() and member.size <= MAX_FILE_BYTES:
                place = (
                    copy.add(read_member(tar, member)) if index.copied else (member.offset_data, member.size)
                )
            elif member.islnk() or (member.issym() and not member.linkname.startswith("/")):
                start = posixpath.dirname(member.name) if member.issym() else ""
                links[len(index.names)] = _plain(posixpath.join(start, member.linkname))
            index.add(_plain(member.name, member.isdir()), place, None)
    rows = {name: row for row, name in enumerate(index.names)} if links else {}
    for row, target in links.items():
        if target in rows:
            index.offsets[row], index.lengths[row] = index.offsets[rows[target]], index.lengths[rows[target]]
    return index


def index_zip(file: BinaryIO, copy: FlatCopy) -> ShardIndex:
    """A member's place includes its header. Its label is what `unzipped` needs besides."""
    try:
        with zipfile.ZipFile(file) as archive:
            return _index_zip(archive, copy)
    except NotImplementedError as error:
        raise ValueError(f"cannot be unpacked ({error}). Pack it again, with `zip -r` or `tar`.") from None
    except (zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"is not a whole zip file ({error}). Fetch or write it again.") from None


def _index_zip(archive: zipfile.ZipFile, copy: FlatCopy) -> ShardIndex:
    members = sorted(archive.infolist(), key=lambda member: member.header_offset)
    if any(member.flag_bits & _IS_ENCRYPTED for member in members):
        raise ValueError("is encrypted. Unpack it, or pack it again without a password.")
    in_place = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    index = ShardIndex(copied=any(member.compress_type not in in_place for member in members))
    names = list(map(_zip_name, members))
    if not any("/" in name.rstrip("/") for name in names):  # Some Windows tools write backslashes.
        names = [name.replace("\\", "/") for name in names]
    ends = [*(member.header_offset for member in members), archive.start_dir][1:]
    for member, name, end in zip(members, names, ends, strict=True):
        start = member.header_offset
        if stat.S_ISLNK(member.external_attr >> 16) or max(member.file_size, end - start) > MAX_FILE_BYTES:
            place = NOWHERE
        else:
            place = copy.add(archive.read(member)) if index.copied else (start, end - start)
        label = None if index.copied else [member.file_size, member.CRC]
        index.add(_plain(name, name.endswith("/")), place, label)
    return index


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without saying so. Windows writes a code page, and perhaps UTF-8 beside it."""
    if member.flag_bits & _IS_UTF_8 or member.orig_filename.isascii():
        return member.orig_filename
    raw, extra = member.orig_filename.encode("cp437"), member.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        raw, extra = extra[9 : 4 + length] if kind == _UNICODE_PATH else raw, extra[4 + length :]
    with suppress(UnicodeError):
        return raw.decode()
    return member.orig_filename


def unzipped(record: bytes, size: int, crc: int) -> bytes:
    with suppress(struct.error, zlib.error):
        start, method, *lengths = _LOCAL_HEADER.unpack_from(record)
        packed = memoryview(record)[_LOCAL_HEADER.size + sum(lengths) :]
        data = zlib.decompressobj(-15).decompress(packed, size + 1) if method else bytes(packed[:size])
        if start == b"PK\3\4" and len(data) == size and zlib.crc32(data) == crc:
            return data
    raise BadSample("is damaged inside its zip file. Fetch or write that again")
