"""Tells a training set from a validation or test set by what people call them."""

import re
from collections.abc import Sequence
from typing import Literal

Role = Literal["training", "evaluation"]

_WORD = re.compile(
    r"(?<![a-z])(?:(train(?:ing|val)?)|val(?:id|idation)?|test(?:ing)?|eval(?:uation)?|dev|holdout)"
    r"(?:set|data)?(?![a-z])",
    re.IGNORECASE,
)


def role(name: str) -> Role | None:
    """None for a name that says nothing, or both."""
    roles: set[Role] = {"training" if found[1] else "evaluation" for found in _WORD.finditer(name)}
    return roles.pop() if len(roles) == 1 else None


def without_role(name: str) -> str:
    """What `val2017` and `train2017` have in common."""
    return _WORD.sub("", name)


def split_path(path: str) -> tuple[str, str, str]:
    """The folder above the part that names the split, that part, and the rest: `data/`, `val`, `/images`."""
    parent, _, last = path.rstrip("/").rpartition("/")
    above, _, middle = parent.rpartition("/")
    # A folder such as `my-test-run` is a project's name more often than a split's.
    if not role(last) and role(middle) and not without_role(middle).strip("0123456789_-"):
        return f"{above}/", middle, f"/{last}"
    return f"{parent}/", last, ""


def are_splits(folders: Sequence[str]) -> bool:
    """`train` alone may be a class of vehicles, and `valid` may stand beside `invalid`."""
    rests = [without_role(name) for name in folders if role(name)]
    return len(set(rests)) < len(rests)


def are_twins(one: str, other: str) -> bool:
    """Whether two names are those of splits of one dataset, as `pets_train` and `val-pets` are."""
    stems = {re.sub(r"[\W_]", "", without_role(name)).lower() for name in (one, other)}
    return bool(role(one) and role(other)) and len(stems) == 1


def are_twin_paths(one: str, other: str) -> bool:
    (folder, part, rest), (their_folder, their_part, their_rest) = split_path(one), split_path(other)
    return (folder, rest) == (their_folder, their_rest) and are_twins(part, their_part)
