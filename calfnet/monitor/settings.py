"""The thresholds of a study, and which of a model's classes play which part in it."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from calfnet.assignments import assigned
from calfnet.errors import CalfnetError, check_ranges, nearest

LEAST_SCORE = 0.1
"""Boxes down to this score keep a track alive, and are kept for recomputing."""
ANIMAL = r"(cows?|calf|calves|cattle|heifer|bull)"
# Whole names, as words. CBVD-5 has foraging and drinking water, and MmCows feeding head up.
ROLE_NAMES = {
    "mounting": "mount(ing|s)?( behaviou?r)?",
    "feeder": r"eat|feed|(\w+ )*(eating|feeding|foraging|grazing)( \w+)*",
    "drinker": r"drink( water| milk)?|(\w+ )*drinking( \w+)*",
}
NO_BEHAVIOUR = r"\b(not?|non|area|zone|trough|bowl|fence)\b"


def words_of(name: str) -> str:
    """`cow drinking water` for CowDrinking_water."""
    name = unicodedata.normalize("NFKC", name)
    return " ".join(re.sub(r"[\W_]|(?<=[a-z])(?=[A-Z][a-z])", " ", name).casefold().split())


def is_named_for(role: str, name: str) -> bool:
    words, usual = words_of(name), rf"({ANIMAL} ?)?({ROLE_NAMES[role]})( {ANIMAL})?"
    return bool(re.fullmatch(usual, words)) and not re.search(NO_BEHAVIOUR, words)


@dataclass(frozen=True, kw_only=True)
class Settings:
    every: float = 0.5
    """Seconds between the frames that the model sees."""
    confidence: float = 0.4
    """The least score of an animal that counts in a budget or starts a track."""
    least_bout: float = 1.0
    """How far a behaviour must lead the present one, as score times seconds, to begin a bout."""
    lost: float = 5.0
    """Seconds out of sight that end a track."""
    visit_gap: float = 10.0
    """The longest pause, in seconds, within one visit."""
    mount_confidence: float = 0.4
    """The score above which a frame speaks for a mount."""
    mount_evidence: float = 0.5
    """The score above `mount_confidence`, times seconds, that makes an event."""
    mount_gap: float = 2.0
    """Seconds out of sight that end a mount."""
    mounting: str = ""
    """The class of mounts, where its name does not tell."""
    feeder: str = ""
    """Likewise, but it may be several classes, parted by commas. So may `drinker`."""
    drinker: str = ""

    def __post_init__(self) -> None:
        check_ranges(self, 0.01, 60, "every")
        check_ranges(self, 0.01, 0.99, "confidence", "mount_confidence")
        check_ranges(self, 0.01, math.inf, "least_bout", "mount_evidence")
        check_ranges(self, 0, 3600, "lost", "visit_gap")
        check_ranges(self, 0, 30, "mount_gap")

    def assigned(self, assignments: Sequence[str]) -> Self:
        """With each `key=value` applied."""
        kinds: dict[str, Any] = {field.name: field.type for field in fields(self)}
        changes = {}
        for key, value in assigned({}, assignments).items():
            if key not in kinds:
                raise CalfnetError(f"there is no setting {key!r}{nearest(key, kinds)}")
            try:
                changes[key] = kinds[key](value)
            except (TypeError, ValueError):
                raise CalfnetError(f"{key} is {value!r}, but must be a number.") from None
        return replace(self, **changes)

    def for_classes(self, classes: Sequence[str]) -> Self:
        """With each role given to the class that is named for it, such as Eating or cow_mount."""
        roles: dict[str, Any] = {}
        for role in ROLE_NAMES:
            given = getattr(self, role)
            for name in filter(None, [given] if role == "mounting" else _listed(given, classes)):
                if name not in classes:
                    raise CalfnetError(f"the model has no class {name!r}{nearest(name, classes)}")
            usual = [name for name in classes if is_named_for(role, name)]
            roles[role] = given or ",".join(usual[:1] if role == "mounting" else usual)
        return replace(self, **roles)

    def places(self, classes: Sequence[str]) -> dict[str, str]:
        """`feeder` or `drinker`, for each class that is a visit to one."""
        roles = ("feeder", "drinker")
        return {name: role for role in roles for name in _listed(getattr(self, role), classes)}

    @property
    def least_score(self) -> float:
        return min(LEAST_SCORE, self.confidence, self.mount_confidence)


def _listed(names: str, classes: Sequence[str]) -> list[str]:
    return [names] if names in classes else [name.strip() for name in names.split(",") if name]


@dataclass(frozen=True, kw_only=True)
class Study:
    """All that is needed, here or on another machine, to watch one more recording."""

    out: Path
    model: Path
    classes: tuple[str, ...]
    settings: Settings
    annotate: bool = False
