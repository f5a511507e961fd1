"""A stage's place in one sweep."""

from dataclasses import dataclass, field
from typing import Any, Literal

from calfnet.sweep.recipe import Candidate
from calfnet.sweep.shelf import Output
from calfnet.sweep.stages import Stage
from calfnet.training.loop import Metrics
from calfnet.training.settings import Training

State = Literal["waiting", "finished", "stopped", "failed"]


@dataclass(kw_only=True)
class Trial:
    """Only a finished trial has an output, so no other can rank."""

    name: str
    stage: Stage
    candidate: Candidate | None = None
    state: State = "waiting"
    output: Output | None = None
    reason: str = ""
    """Why it was stopped, or failed."""
    out_of_memory: bool = False
    places: list[str] = field(default_factory=list)
    """The nodes and GPUs that it has run on, in order."""
    metrics: Metrics = field(default_factory=dict)
    """The latest value of each."""

    def finish(self, output: Output) -> None:
        self.state, self.output, self.reason = "finished", output, ""
        self.metrics = dict(output.metrics)

    def next_stage(self, training: Training, **changes: Any) -> Stage:
        """A stage that starts from this trial's weights."""
        return Stage(dataset=self.stage.dataset, parent=self.weights, training=training, **changes)

    @property
    def weights(self) -> str:
        assert self.output, f"{self.name} is {self.state}"
        return self.output.weights
