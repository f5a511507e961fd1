"""The one exception that commands show as a message rather than a traceback."""

import difflib
import math
from collections.abc import Iterable


class CalfnetError(Exception):
    """A fault that the user can mend. The message says what was found, where, and what to do."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a sentence about an unknown word: a suggestion if one is close, else a stop."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else "."


def check_ranges(settings: object, least: float, most: float, *names: str) -> None:
    """Refuse the first of the named fields that is not between `least` and `most`."""
    for name in names:
        value = getattr(settings, name)
        if not (least <= value <= most and math.isfinite(value)):
            allowed = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
            raise CalfnetError(f"{name} is {value}, but must be {allowed}.")
