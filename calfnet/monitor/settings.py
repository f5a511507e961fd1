"""The thresholds of a study, and which of a model's classes play which part in it."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from calfnet.errors import CalfnetError, check_ranges, nearest

ROLE_WORDS = {"mounting": "mount", "feeder": "eat|feed", "drinker": "drink"}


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
    """The class of mounts, where its name does not tell. Likewise `feeder` and `drinker`."""
    feeder: str = ""
    drinker: str = ""

    def __post_init__(self) -> None:
        check_ranges(self, 0.01, 60, "every")
        check_ranges(self, 0.01, 0.99, "confidence", "mount_confidence")
        check_ranges(self, 0.01, math.inf, "least_bout", "mount_evidence")
        check_ranges(self, 0, 3600, "lost", "visit_gap")
        check_ranges(self, 0, 30, "mount_gap")

    def assigned(self, assignments: Iterable[str]) -> Self:
        """With each `key=value` applied."""
        kinds: dict[str, Any] = {field.name: field.type for field in fields(self)}
        changes = {}
        for assignment in assignments:
            key, _, value = assignment.partition("=")
            if key not in kinds:
                raise CalfnetError(f"there is no setting {key!r}{nearest(key, kinds)}")
            try:
                changes[key] = kinds[key](value)
            except ValueError:
                raise CalfnetError(f"{key} is {value!r}, but must be a number.") from None
        return replace(self, **changes)

    def for_classes(self, classes: Sequence[str]) -> Self:
        """With each role given to the class that is named for it, such as Eating or cow_mount."""
        roles: dict[str, Any] = {}
        for role, word in ROLE_WORDS.items():
            if (name := getattr(self, role)) and name not in classes:
                raise CalfnetError(f"the model has no class {name!r}{nearest(name, classes)}")
            usual = re.compile(rf"((cow|calf|cattle)[ _-]?)?({word})(ing)?", re.IGNORECASE)
            roles[role] = name or next(filter(usual.fullmatch, classes), "")
        return replace(self, **roles)


@dataclass(frozen=True, kw_only=True)
class Study:
    """All that is needed, here or on another machine, to watch one more recording."""

    out: Path
    model: Path
    classes: tuple[str, ...]
    settings: Settings
    annotate: bool = False
