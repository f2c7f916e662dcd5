"""The fields of an `image_folder`: files that share each image's name, and its class folder."""

import itertools
import posixpath
from collections.abc import Callable

from loader_server.errors import ServerError
from loader_server.sources.base import Context, Source
from loader_server.sources.fields.columns import Columns
from loader_server.sources.fields.source import FieldsSource, warn_of_defaults
from loader_server.sources.fields.spec import FieldSpec, FieldsSpec
from loader_server.sources.files import FileSource
from loader_server.sources.names import Names


def is_folder(field: FieldSpec) -> bool:
    return field.kind == "class" and field.origin in (["folder"], ["label"]) and not field.template


def with_sidecars(
    spec: FieldsSpec,
    context: Context,
    listed: Names,
    counts: dict[str, int],
    files_at: Callable[[Names], FileSource],
) -> Source:
    """`listed` are all images below the root, of which each class folder in turn has as many as `counts` says."""
    first, stem_of = spec.first_image, _stems(spec)
    patterns = {name: _pattern(field) for name, field in spec.fields.items() if not is_folder(field)}
    by_folder = [name for name in spec.fields if name not in patterns]
    if by_folder and not counts:
        raise ServerError(f"{spec.place} has no class folders for the field {by_folder[0]!r}.")
    folders, names, columns, unclaimed = list(counts), {name: Names() for name in patterns}, Columns(), 0
    labels = itertools.chain.from_iterable(map(itertools.repeat, itertools.count(), counts.values()))
    for path, label in itertools.zip_longest(listed, labels):
        unclaimed += (stem := stem_of(path)) is None
        if stem:
            for name, pattern in patterns.items():
                names[name].append(path if name == first else pattern.replace("{}", stem))
            for name in by_folder:
                columns.add(name, spec.fields[name], label, folders)
    if not names[first]:
        raise ServerError(
            f"no image in {spec.place} is named like {patterns[first].replace('{}', 'NAME')}, as the field "
            f"{first!r} asks. One is {listed[0]}. Correct its `from:`, or write `from: image` for any image."
        )
    files = {name: files_at(each) for name, each in names.items()}
    images = files[first]
    images.left_out[f"images that the `from:` of the field {first!r} does not match"] += unclaimed
    for name, file in files.items():
        if name == first or file.spot_check():
            continue
        if "default" in spec.fields[name].model_fields_set:
            warn_of_defaults(name, spec)
        else:
            raise ServerError(
                f"cannot find {file.name(0)} for the field {name!r}, or any other such file that was tried. "
                "Correct its `from:`, or give it a `template:`."
            )
    return FieldsSource(spec, context, files, columns, images.name, names[first].digest())


def _pattern(field: FieldSpec) -> str:
    """The path of a field's file, with {} for what it shares with the image's."""
    ending = "" if field.origin == ["image"] else field.inside[0]
    return field.template or "{}" + (f".{ending}" if ending[:1].isalnum() else ending)


def _stems(spec: FieldsSpec) -> Callable[[str], str | None]:
    """For an image's path: what stands for {} if it is a sample's, "" if another field's, and else None."""
    first = spec.first_image
    sides = {name: _pattern(f).split("{}", 1) for name, f in spec.fields.items() if not is_folder(f)}
    narrowest_first = sorted(sides, key=lambda name: (-len("".join(sides[name])), name != first))

    def stem_of(path: str) -> str | None:
        for name in narrowest_first:
            start, end = sides[name]
            if path.startswith(start) and path.lower().endswith(end.lower()):
                middle = path[len(start) : len(path) - len(end)]
                return "" if name != first else middle if end else posixpath.splitext(middle)[0]
        return None

    return stem_of
