"""What a sweep ends with."""

from dataclasses import dataclass
from pathlib import Path

from calfnet.sweep.recipe import Goal
from calfnet.sweep.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A sweep that has ended."""

    name: str
    run_id: str
    url: str | None
    synthetic: bool
    trials: list[Trial]
    """The dense one first."""
    goal: Goal
    """With the runtime and threads that the finalists were last timed in."""
    device: str
    """What they were timed on."""
    best: Trial | None = None
    front: tuple[str, ...] = ()
    """The finalists that no other matches in accuracy, latency and size."""
    weights: Path | None = None
    """The best model's file on this machine."""
    verdict: str = ""

    @property
    def finalists(self) -> list[Trial]:
        """The dense one first."""
        return [trial for trial in self.trials if "finalist" in trial.metrics]

    @property
    def listed(self) -> list[Trial]:
        """What people are shown: of the many screened cuts, only the finalists."""
        return [t for t in self.trials if t.stage.kind != "screened" or "finalist" in t.metrics]
