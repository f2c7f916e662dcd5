"""Decides which label each class name gets, so that it has the same one in every split.

A training set keeps its own numbering. Another split takes it, or is refused. The training set of a split is its
twin, the one whose name differs only in the word for the split. Other training sets count only as far as their
classes show a relation, since a config may hold unrelated datasets.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator

from loader_protocol.text import suggest
from loader_server.config.fields import expecting
from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import looking_around
from loader_server.runtime.logs import log
from loader_server.sources.base import Context, Source, SourceSpec
from loader_server.sources.labels.numbering import UNUSED, Numbering
from loader_server.sources.labels.splits import (
    Role,
    are_twin_paths,
    are_twins,
    role,
    split_path,
    without_role,
)
from loader_server.sources.storage.storage import Storage

OWN = "own"
FIX = (
    "Under `source:`, write `classes: NAME` to take the numbers of the dataset NAME, "
    f"`classes: [a, b, ...]` to list them, or `classes: {OWN}` to number this set by itself."
)

Specs = Mapping[str, SourceSpec]
Classes = Annotated[list[str] | str | None, expecting("a list of names, or another dataset's name")]


def _distinct(classes: list[str] | str | None) -> list[str] | str | None:
    counts = Counter(classes if isinstance(classes, list) else ())
    if twice := [name for name, count in counts.items() if count > 1 and name != UNUSED]:
        raise ValueError(f"names {twice[0]!r} twice.")
    return classes


DistinctClasses = Annotated[Classes, AfterValidator(_distinct)]


class ClassesSpec(SourceSpec):
    """A source with the key `classes`."""

    task: ClassVar[str]
    """Datasets for different tasks are related only if they are twins by name."""

    classes: DistinctClasses = None

    @property
    @abstractmethod
    def place(self) -> str:
        """The path whose name may say which split this is."""

    @property
    def states_labels(self) -> bool:
        """Whether `classes` settles which label each name gets."""
        return self.classes is not None

    def stated(self, context: Context) -> Numbering | None:
        """The classes that the config gives."""
        if isinstance(self.classes, list):
            return Numbering(self.classes, "`classes:`")
        if self.classes is None or (self.classes == OWN and OWN not in context.specs):
            return None
        if self.classes not in context.specs:
            hint = suggest(self.classes, [*context.specs, OWN])
            raise ServerError(f"`classes:` takes a list or a dataset's name, not {self.classes!r}. {hint}")
        if not (numbering := Numbering.of(context.source_of(self.classes), self.classes)).classes:
            raise ServerError(f"`classes:` names the dataset {self.classes!r}, which has no class names.")
        return numbering

    def role(self, context: Context) -> Role | None:
        return _role(self, context.specs)

    def training_sets(self, context: Context) -> tuple[list[str], list[str]]:
        """The datasets whose numbering this one may take: its twins, and all that are for the same task."""
        specs = context.specs
        if self.states_labels or self.role(context) == "training":
            return [], []
        training = [
            name
            for name, spec in specs.items()
            if _role(spec, specs) == "training" and not self._lends_classes_to(spec, specs)
        ]
        alike = [name for name in training if getattr(specs[name], "task", self.task) == self.task]
        names = [name for name, spec in specs.items() if self.same_as(spec)]
        twins = [name for name in training if any(are_twins(name, ours) for ours in names)]
        twins = twins or [name for name in alike if are_twin_paths(_place(specs[name]), self.place)]
        places = {_place(specs[name]) for name in twins} - {""}
        return twins + [name for name in alike if name not in twins and _place(specs[name]) in places], alike

    def _lends_classes_to(self, other: SourceSpec, specs: Specs) -> bool:
        """Whether the other takes its classes from this one, directly or not."""
        for _ in specs:
            if not isinstance(named := getattr(other, "classes", None), str) or named not in specs:
                return False
            if self.same_as(other := specs[named]):
                return True
        return False


class LabelledSpec(ClassesSpec):
    """A source of images with a class or some numbers each."""

    task = "classification"

    labels: bool = True
    storage_options: dict[str, Any] = {}

    def classes_at(self, place: str) -> list[str]:
        """The classes of the same kind of source at another place, if that is cheap to learn."""
        return []

    def neighbours(self, folder: str) -> list[str]:
        """The names in a folder that `classes_at` may be asked about."""
        return []

    def storage(self) -> Storage:
        return Storage(self.storage_options)

    def numbering(self, own: Numbering, context: Context) -> Numbering:
        """`own` is how the set would number its classes by itself."""
        chosen = self.stated(context) or self._inherited(own, context) or own
        log_origin(chosen, context)
        return chosen.with_numbers(own.classes) if chosen.by_value else chosen

    def _inherited(self, own: Numbering, context: Context) -> Numbering | None:
        own_role = self.role(context)
        if self.classes is not None or own_role == "training":
            return None
        twins, alike = self.training_sets(context)
        folder = split_path(self.place)[0]
        beside = [
            name for name in alike if (at := _place(context.specs[name])) and split_path(at)[0] == folder
        ]
        twin = _choose(own, numberings(twins, context), any(name in beside for name in twins), "evaluation")

        def groups(by_value: bool) -> Iterator[tuple[list[Numbering], bool]]:
            """The most closely related first, and whether they lie beside this set."""
            yield numberings(beside, context), True
            if not own.by_value and not by_value:
                with looking_around():
                    on_disk = self._on_disk(context)
                yield on_disk, True
            if own_role == "evaluation":
                yield numberings([name for name in alike if name not in beside], context), False

        def counts(rival: Numbering) -> bool:
            numbers = rival.numbers(own.classes)
            if own.by_value or rival.by_value:  # Unrelated sets share some numbers, so all must match.
                is_related = own_role is not None or len(numbers) == len(rival.classes)
                return not twins and None not in numbers and is_related
            return not twin or numbers == twin.numbers(own.classes)

        # A closer set that agrees with the twin still gives the list of classes, which the fingerprint holds.
        for by_value in own.by_value, not own.by_value:
            for rivals, near in groups(by_value):
                counted = [rival for rival in rivals if rival.by_value == by_value and counts(rival)]
                if chosen := _choose(own, counted, near, own_role):
                    return chosen
        return twin and (twin if own.clash(twin) else own._replace(origin=twin.origin))

    def _on_disk(self, context: Context) -> list[Numbering]:
        """The training sets beside this one that the config does not name."""
        folder, part, rest = split_path(self.place)
        taken = {spec.place for spec in context.specs.values() if isinstance(spec, LabelledSpec)}
        names = [name for name in self.neighbours(folder) if role(name) == "training"]
        twins = [name for name in names if without_role(name) == without_role(part)]
        plain = [name for name in names if not without_role(name.partition(".")[0])]
        places = [place for name in twins or plain if (place := folder + name + rest) not in taken]
        return [Numbering(self.classes_at(place), place) for place in places]


def numberings(names: list[str], context: Context) -> list[Numbering]:
    return [Numbering.of(context.source_of(name), name) for name in names]


def log_origin(numbering: Numbering, context: Context) -> None:
    if numbering.origin:
        log.info("%s: classes are numbered as in %s.", context.name, numbering.origin)


def agreed(rivals: list[Numbering], names: list[str]) -> Numbering:
    """The smallest of several training sets, which must all give these names the same labels."""
    rival = min(rivals, key=lambda rival: len(rival.classes))
    numbers = rival.numbers(names)
    if other := next((other for other in rivals if other.numbers(names) != numbers), None):
        raise ServerError(f"{rival.origin} and {other.origin} number its classes differently. {FIX}")
    return rival


def _choose(own: Numbering, rivals: list[Numbering], beside: bool, own_role: Role | None) -> Numbering | None:
    found = own.classes
    numbered = [(rival, rival.numbers(found)) for rival in rivals if rival.classes]
    if covering := [rival for rival, numbers in numbered if None not in numbers]:
        rival = agreed(covering, found)
        if own_role is None and own.clash(rival):
            raise ServerError(f"by itself it would number classes unlike {rival.origin} beside it. {FIX}")
        return rival if own_role or len(rival.classes) == len(found) else None
    for rival, numbers in numbered if own_role else ():
        extra = found[numbers.index(None)]
        if own.clash(rival):
            raise ServerError(
                f"it has the class {extra!r}, which {rival.origin} lacks, so that their numbers differ. {FIX}"
            )
        if beside and len(found) == 1 and not own.by_value and not rival.by_value:
            raise ServerError(
                f"its only class, {extra!r}, is not one of {rival.origin}, and every label would be 0. "
                f"Write `labels: false` to serve it without labels, or `classes: {OWN}`."
            )
    return None


def check_splits(specs: Specs, source_of: Callable[[str], Source]) -> None:
    """Refuse splits that still disagree once all are open, such as a Dataset that numbers its classes itself."""
    keys = {name: getattr(spec, "classes", None) for name, spec in specs.items()}
    opened = {
        name: Numbering.of(source_of(name), name)
        for name, key in keys.items()
        if not isinstance(key, str) or are_twins(name, key)
    }
    pairs = [pair for pair in combinations(opened, 2) if are_twins(*pair)]
    training = [name for name in opened if _role(specs[name], specs) == "training"]
    for name, ours in opened.items():
        if isinstance(specs[name], ClassesSpec) or role(name) != "evaluation":
            continue
        covering = [other for other in training if None not in opened[other].numbers(ours.classes)]
        has_twin = any(are_twins(name, other) for other in training)
        if not has_twin and all(ours.clash(opened[other]) for other in covering):
            pairs += [(other, name) for other in covering]
    for first, second in pairs:
        if clash := opened[second].clash(opened[first]):
            raise ServerError(
                f"datasets.{second}: the class {clash} Give both the same list of classes, or write "
                f"`classes: NAME` under one's `source:` to take the numbers of the other. If they are meant to "
                f"differ, write `classes: {OWN}`, or name the two so that they are not splits of one dataset."
            )


def _place(spec: SourceSpec) -> str:
    return spec.place if isinstance(spec, ClassesSpec) else ""


def _role(spec: SourceSpec, specs: Specs) -> Role | None:
    """By the name of its folder or file, or else by the names of the datasets that use it."""
    if by_place := role(split_path(_place(spec))[1]):
        return by_place
    roles = {role(name) for name, other in specs.items() if spec is other or spec.same_as(other)}
    return "training" if "training" in roles else "evaluation" if "evaluation" in roles else None
