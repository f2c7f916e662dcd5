"""Decides which number each class name gets.

A set that lacks one of its training set's classes must keep the training set's numbers for the rest.
"""

import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from loader_protocol.text import suggest
from loader_server.config.fields import expecting
from loader_server.errors import ServerError
from loader_server.logs import log
from loader_server.sources.base import Context, SourceSpec
from loader_server.sources.python import PythonSpec
from loader_server.sources.splits import Role, role, split_path, without_role
from loader_server.sources.storage import Storage

OWN = "own"


def _distinct(classes: list[str] | str | None) -> list[str] | str | None:
    if isinstance(classes, list) and (twice := [name for name, n in Counter(classes).items() if n > 1]):
        raise ValueError(f"names {twice[0]!r} twice.")
    return classes


class Numbering(NamedTuple):
    classes: list[str]
    origin: str = ""
    """Whose classes they are. Empty for the set's own."""

    def numbers(self, names: Sequence[str]) -> list[int | None]:
        """Other letter case, or accents as macOS spells them, match where that is unambiguous."""
        exact = {name: number for number, name in enumerate(self.classes)}
        counts = Counter(map(_folded, self.classes))
        loose = {_folded(name): number for name, number in exact.items() if counts[_folded(name)] == 1}
        taken = {exact[name] for name in names if name in exact}
        near = {name: number for name in names if (number := loose.get(_folded(name))) not in taken}
        return [exact.get(name, near.get(name)) for name in names]

    def unknown(self, name: str) -> str:
        hint = suggest(name, self.classes)
        return f"the class {name!r} is not among those of {self.origin}. {hint if len(hint) < 300 else ''}"


class LabelledSpec(SourceSpec):
    """A source of images with a class or some numbers each."""

    classes: Annotated[
        list[str] | str | None,
        expecting("a list of names, or another dataset's name"),
        AfterValidator(_distinct),
    ] = None
    labels: bool = True
    storage_options: dict[str, Any] = {}

    @property
    @abstractmethod
    def place(self) -> str:
        """The path whose name may say which split this is."""

    def classes_at(self, place: str) -> list[str]:
        """The classes of a like source at another place, if that is cheap to learn."""
        return []

    def neighbours(self, folder: str) -> list[str]:
        """The names in a folder that `classes_at` may be asked about."""
        return []

    def storage(self) -> Storage:
        return Storage(self.storage_options)

    def stated(self, context: Context) -> Numbering | None:
        """The classes that the config gives."""
        if isinstance(self.classes, list):
            return Numbering(self.classes, "`classes:`")
        if self.classes is None or (self.classes == OWN and OWN not in context.specs):
            return None
        if self.classes not in context.specs:
            hint = suggest(self.classes, [*context.specs, OWN])
            raise ServerError(f"`classes:` takes a list or a dataset's name, not {self.classes!r}. {hint}")
        if not (classes := list(context.source_of(self.classes).classes)):
            raise ServerError(f"`classes:` names the dataset {self.classes!r}, which has no class names.")
        return Numbering(classes, f"the dataset {self.classes!r}")

    def numbering(self, found: list[str], context: Context) -> Numbering:
        """`found` are the set's own class names, in the order that it would number them by itself."""
        if stated := self.stated(context):
            return stated
        own_role = _role(self, context)
        if self.classes is not None or own_role == "training":
            return Numbering(found)
        for rivals, beside in self._training_sets(context, own_role):
            if chosen := self._choose(found, rivals, beside, own_role):
                if chosen.classes != found:
                    log.info("%s: classes are numbered as in %s.", context.name, chosen.origin)
                return chosen
        return Numbering(found)

    def _training_sets(self, context: Context, own: Role | None) -> Iterator[tuple[list[Numbering], bool]]:
        """Groups of them, the most closely related first, and whether they lie beside this set."""
        folder, part, rest = split_path(self.place)
        configured = {
            name: spec.place if isinstance(spec, LabelledSpec) else ""
            for name, spec in context.specs.items()
            if isinstance(spec, LabelledSpec | PythonSpec) and not self.same_as(spec)
            if _role(spec, context) == "training" and not self._leads(spec, context)
        }

        def opened(names: list[str]) -> list[Numbering]:
            return [Numbering(list(context.source_of(n).classes), f"the dataset {n!r}") for n in names]

        beside = [name for name, place in configured.items() if place and split_path(place)[0] == folder]
        yield opened(beside), True
        taken = {spec.place for spec in context.specs.values() if isinstance(spec, LabelledSpec)}
        names = [name for name in self.neighbours(folder) if role(name) == "training"]
        twins = [name for name in names if without_role(name) == without_role(part)]
        plain = [name for name in names if not without_role(name.partition(".")[0])]
        places = [place for name in twins or plain if (place := folder + name + rest) not in taken]
        yield [Numbering(self.classes_at(place), place) for place in places], True
        if own == "evaluation":
            yield opened([name for name in configured if name not in beside]), False

    def _leads(self, other: SourceSpec, context: Context) -> bool:
        """Whether the other takes its classes from this one."""
        named = getattr(other, "classes", None)
        return isinstance(named, str) and self.same_as(context.specs.get(named))

    def _choose(
        self, found: list[str], rivals: list[Numbering], beside: bool, own: Role | None
    ) -> Numbering | None:
        fix = (
            "Under `source:`, write `classes: NAME` to take the numbers of the dataset NAME, "
            f"`classes: [a, b, ...]` to list them, or `classes: {OWN}` to number this set by itself."
        )
        numbered = [(rival, rival.numbers(found)) for rival in rivals if rival.classes]
        if covering := [(rival, numbers) for rival, numbers in numbered if None not in numbers]:
            rival, numbers = min(covering, key=lambda pair: len(pair[0].classes))
            if other := next((other for other, theirs in covering if theirs != numbers), None):
                raise ServerError(f"{rival.origin} and {other.origin} number its classes differently. {fix}")
            if own is None and numbers != list(range(len(found))):
                raise ServerError(f"by itself it would number classes unlike {rival.origin} beside it. {fix}")
            return rival if own or len(rival.classes) == len(found) else None
        for rival, numbers in numbered if own else ():
            extra = found[numbers.index(None)]
            if any(number not in (None, ours) for ours, number in enumerate(numbers)):
                raise ServerError(
                    f"it has the class {extra!r}, which {rival.origin} lacks, so that their numbers differ. {fix}"
                )
            if beside and len(found) == 1:
                raise ServerError(
                    f"its only class, {extra!r}, is not one of {rival.origin}, and every label would be 0. "
                    f"Write `labels: false` to serve it without labels, or `classes: {OWN}`."
                )
        return None


def _role(spec: SourceSpec, context: Context) -> Role | None:
    """By the name of its folder or file, or else by the names of the datasets that use it."""
    if isinstance(spec, LabelledSpec) and (by_place := role(split_path(spec.place)[1])):
        return by_place
    roles = {role(name) for name, other in context.specs.items() if spec.same_as(other)}
    return "training" if "training" in roles else "evaluation" if "evaluation" in roles else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
