"""WebDataset shards: tar files in which the members with one key make a sample."""

import json
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, NamedTuple

from loader_server.config.fields import Location, OneOrMore
from loader_server.decode.extensions import way_to_serve
from loader_server.sources.fields.spec import FieldSpec, split_ending
from loader_server.sources.fields.values import cell_in_file
from loader_server.sources.shards.index import MAX_FILE_BYTES, FlatCopy, ShardIndex
from loader_server.sources.shards.members import TAR_ENDINGS, opened_tar, read_member
from loader_server.sources.shards.source import ShardedSpec
from loader_server.sources.storage.listing import is_image
from loader_server.sources.storage.selection import is_junk

_LABEL_EXTENSIONS = ("cls", "class", "label")
_MAX_LABEL_BYTES = 16 << 20


class _Wanted(NamedTuple):
    """One member that each sample should have."""

    origin: str
    """As the config names it."""
    extensions: tuple[str, ...]
    """Any one will do. Empty for any image."""
    is_stored: bool
    """Whether it is read when its sample is, and not into the index."""
    is_optional: bool = False

    def extension_of(self, name: str) -> str | None:
        """The end of a member's name, in lower case, that would make it this one."""
        if not self.extensions:
            return name.rpartition(".")[2] if is_image(name) else None
        for extension in self.extensions:
            if name.endswith(f".{extension}"):
                return extension
        return None


class _Member(NamedTuple):
    name: str
    info: tarfile.TarInfo
    place: tuple[int, int]
    content: bytes


@dataclass
class _Sample:
    key: str
    members: dict[str, _Member] = field(default_factory=dict)
    """By extension."""

    def lacks(self, what: str) -> ValueError:
        return ValueError(
            f"has no {what} for {self.key}, whose members are: {', '.join(sorted(self.members))}."
        )


class TarSpec(ShardedSpec):
    paths_key = "shards"
    suffixes = TAR_ENDINGS
    replaced_keys = ("image", "label")

    type: Literal["tar"]
    shards: OneOrMore[Location]
    image: str | None = None
    """The extension of the image, where a sample has several."""
    label: str | None = None
    """The extension of the label, or `json.FIELD`."""

    def scan(self, file: BinaryIO, copy: FlatCopy) -> ShardIndex:
        wanted = self._wanted()
        with opened_tar(file) as tar:
            index = ShardIndex(copied=tar.fileobj is not file)
            members = list(_members(tar, list(wanted.values()), copy if index.copied else None))
        left_out = Counter({"members with no extension": sum(map(_is_bare_file, tar.getmembers()))})
        endings: Counter[str] = Counter()
        for sample in _samples(members, list(wanted.values())):
            found = {name: _find(sample, each, wanted.values()) for name, each in wanted.items()}
            if any(found.values()) or any(is_image(f".{each}") for each in sample.members):
                for name, each in wanted.items():
                    if not found[name] and not each.is_optional:
                        raise sample.lacks(each.origin)
                (self._add_fields if self.fields else self._add_labelled)(index, sample, found)
                unused = (end for end, member in sample.members.items() if member not in found.values())
                left_out.update(
                    f".{end.rpartition('.')[2]} members, which `fields` could serve" for end in unused
                )
            else:
                left_out["samples with no image"] += 1
                endings.update(f".{end.rpartition('.')[2]}" for end in sample.members)
        if (
            not self.image
            and not self.fields
            and len(index.names) < sum(n for e, n in endings.items() if way_to_serve(e))
        ):
            worst = max(filter(way_to_serve, endings), key=endings.__getitem__)
            raise ValueError(
                f"holds mostly {worst} pictures, which cannot be served. Convert them, or say which members are "
                "the images with `image: jpg` or the like."
            )
        index.left_out = dict(+left_out)
        return index

    def _wanted(self) -> dict[str, _Wanted]:
        if self.fields:
            usual = {"image": (), "label": _LABEL_EXTENSIONS}
            return {
                name: _Wanted(
                    ending := each.inside[0].lower(),
                    usual.get(ending, (ending,)),
                    _is_stored(each),
                    "default" in each.model_fields_set,
                )
                for name, each in self.fields.items()
            }
        image = (self.image.lower().lstrip("."),) if self.image else ()
        label = (split_ending(self.label)[0].lower(),) if self.label else _LABEL_EXTENSIONS
        wanted = {"image": _Wanted(self.image or "image", image, True)}
        return wanted | (
            {"label": _Wanted(self.label or "", label, False, not self.label)} if self.labels else {}
        )

    def _add_labelled(self, index: ShardIndex, sample: _Sample, found: dict[str, Any]) -> None:
        label = None
        if member := found.get("label"):
            label = _label(member.name, member.content, split_ending(self.label or "")[1])
        elif self.labels and (
            odd := [e for e in sample.members if e.rpartition(".")[2] in _LABEL_EXTENSIONS]
        ):
            raise ValueError(
                f"{sample.lacks('cls')} Write `label: {odd[0]}`, or `labels: false` to use none."
            )
        index.add(found["image"].name, found["image"].place, label)

    def _add_fields(self, index: ShardIndex, sample: _Sample, found: dict[str, Any]) -> None:
        first = self.first_image
        index.add(found[first].name, found[first].place, None)
        for name, each in self.fields.items():
            member = found[name]
            if not _is_stored(each):
                try:
                    cell = member and cell_in_file(each, member.content, member.name, each.inside[1])
                except ValueError as error:
                    raise ValueError(f"has the field {name!r} of {sample.key}, which {error}.") from None
                index.cells.setdefault(name, []).append(cell)
            elif name != first:
                index.places.setdefault(name, []).append(member.place)


def _is_stored(field: FieldSpec) -> bool:
    """Whole JSON members are too large for an index of millions."""
    is_whole = field.kind == "json" and not any(field.inside[1]) and "default" not in field.model_fields_set
    return field.is_binary or is_whole


def _is_bare_file(header: tarfile.TarInfo) -> bool:
    return "." not in header.name.rpartition("/")[2] and not header.isdir()


def _members(tar: tarfile.TarFile, wanted: list[_Wanted], copy: FlatCopy | None) -> Iterator[_Member]:
    """Those that may be wanted are read or copied at once, since a packed shard is slow to go back in."""
    stored: dict[str, tarfile.TarInfo] = {}
    for header in tar:
        # tar writes a file's second hard link as a link to the first.
        stored[header.name] = info = stored.get(header.linkname, header) if header.islnk() else header
        name = posixpath.normpath(header.name).lstrip("/")
        if "." not in name.rpartition("/")[2] or header.isdir() or any(map(is_junk, name.split("/"))):
            continue
        uses = {each.is_stored for each in wanted if each.extension_of(name.lower())}
        place, content = (info.offset_data, info.size), b""
        if info.isreg() and not info.issparse():
            if False in uses and info.size <= _MAX_LABEL_BYTES:
                content = read_member(tar, info)
            if True in uses and copy and info.size <= MAX_FILE_BYTES:
                place = copy.add(content or read_member(tar, info))
        yield _Member(name, info, place, content)


def _samples(members: list[_Member], wanted: list[_Wanted]) -> list[_Sample]:
    samples: list[_Sample] = []
    by_key: dict[str, _Sample] = {}  # `tar cf` of a folder does not keep a sample's members together.
    for member, key in zip(members, _keys([member.name for member in members], wanted), strict=True):
        extension = member.name[len(key) + 1 :].lower()
        if key not in by_key or extension in by_key[key].members:
            samples.append(_Sample(key))
            by_key[key] = samples[-1]
        by_key[key].members[extension] = member
    return samples


def _keys(names: list[str], wanted: list[_Wanted]) -> Iterator[str]:
    """A key ends at the first dot of the file's name, or at a later one if all that is wanted has that key."""
    if all(name.count(".") == 1 for name in names):
        yield from (name.partition(".")[0] for name in names)
        return
    having: defaultdict[str, set[int]] = defaultdict(set)
    for name in names:
        for number, each in enumerate(wanted):
            if extension := each.extension_of(name.lower()):
                having[name[: -len(extension) - 1]].add(number)
    needed = {number for number, each in enumerate(wanted) if not each.is_optional}
    whole = {
        key
        for key, numbers in having.items()
        if len({wanted[n].extensions for n in numbers}) > 1 and numbers >= needed
    }
    # A lone image shows less: `0.seg.jpg` may belong to `0.jpg`, and `0.left.jpg` to `0.right.jpg`.
    enough = {
        key
        for key, numbers in having.items()
        if numbers >= needed and any(wanted[n].extensions for n in numbers)
    }
    for name in names:
        folder, slash, file = name.rpartition("/")
        parts = file.split(".")
        keys = [folder + slash + ".".join(parts[:end]) for end in range(1, len(parts))]
        likely = [key for key in reversed(keys) if key in whole] + [key for key in keys if key in enough]
        yield (likely or keys)[0]


def _find(sample: _Sample, one: _Wanted, wanted: Iterable[_Wanted]) -> _Member | None:
    if one.extensions:
        extensions = [each for each in sample.members if each in one.extensions]
    else:
        taken = {extension for other in wanted for extension in other.extensions}
        extensions = [each for each in sample.members if is_image(f".{each}") and each not in taken]
        if len(extensions) > 1:
            first, second = (sample.members[each].name for each in extensions[:2])
            raise ValueError(
                f"has two images with the key {sample.key}: {first} and {second}. A key ends at the first dot "
                f"of the file's name. Choose one with `image: {extensions[1]}`, serve both with `fields:`, or "
                f"write `image: {second.rpartition('.')[2]}` if each is a sample."
            )
    if not extensions:
        return None
    member = sample.members[extensions[-1]]
    _checked(member.info, MAX_FILE_BYTES if one.is_stored else _MAX_LABEL_BYTES)
    return member


def _checked(member: tarfile.TarInfo, most: int) -> None:
    name = member.name
    if not member.isreg() or member.issparse():
        raise ValueError(f"holds {name} as a link or a sparse file. Write it with `tar --dereference`.")
    if member.size > most:
        raise ValueError(f"holds {name}, which is larger than the {most >> 20:,} MiB that it may have.")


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
    return "" if value is None else value
