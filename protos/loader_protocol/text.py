"""Wording that messages on both sides share."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a file name cannot drive a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to a wrong one, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(str(name)[:100].lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_lower_case.values()) or 'nothing; it takes none'}."
