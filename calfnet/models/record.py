"""What a model and its ancestors trained on, as short hashes that name no file."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

MARK_BYTES, NAME_BYTES, SCENE_BYTES = 6, 4, 16
ENTRY_BYTES = {"images": MARK_BYTES, "held_out": MARK_BYTES, "recordings": NAME_BYTES + SCENE_BYTES}


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainingRecord:
    """Empty for an untrained network. `calfnet.models.provenance` fills it and reads it."""

    images: frozenset[bytes] = frozenset()
    """Two marks for each image: one of its file, and one that survives re-encoding."""
    held_out: frozenset[bytes] = frozenset()
    """Those of frames that a split by blocks of time kept apart from the rest of a recording."""
    recordings: frozenset[bytes] = frozenset()
    """For each, a hash of its name and then one of its scene."""
    complete: bool = True
    """False if the model or an ancestor was trained where no record was kept."""

    def __or__(self, other: Self) -> "TrainingRecord":
        return TrainingRecord(
            **{name: getattr(self, name) | getattr(other, name) for name in ENTRY_BYTES},
            complete=self.complete and other.complete,
        )

    def as_json(self) -> dict[str, Any]:
        joined = {name: b"".join(sorted(getattr(self, name))) for name in ENTRY_BYTES}
        text = {name: base64.b64encode(entries).decode() for name, entries in joined.items()}
        return {**text, "complete": self.complete}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> Self:
        """`None` is for a model that has no record."""
        if stored is None:
            return cls(complete=False)
        entries = {}
        for name, size in ENTRY_BYTES.items():
            joined = base64.b64decode(stored[name])
            entries[name] = frozenset(joined[i : i + size] for i in range(0, len(joined), size))
        return cls(**entries, complete=stored["complete"])
