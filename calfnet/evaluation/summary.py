"""A model's scores on one split, as a table and as a page."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from calfnet.evaluation.accuracy import Matches, precision_curves, score, slices
from calfnet.evaluation.bootstrap import intervals, unit_of
from calfnet.evaluation.mistakes import Mistake, mistakes
from calfnet.evaluation.pages import Mark, chart, embedded, photo, render

HEADER = ("", "mAP50", "mAP50-95", "P", "R", "images", "boxes", "95% interval of mAP50")
SHOWN_MISTAKES = 6


class Summary:
    """Scores overall, by class and by slice, each with an interval, and the mistakes."""

    def __init__(self, matches: Sequence[Matches], classes: Sequence[str]) -> None:
        self.matches, self.classes = matches, classes
        self.scores = score(matches, classes)
        self.mistakes = mistakes(matches, len(classes), self.scores.threshold)
        spread = intervals(matches, classes)
        self.fields: dict[str, Any] = {
            **asdict(self.scores),
            "map50_interval": spread[None],
            "resampled": unit_of(matches),
            "confusion": self.mistakes.confusion.tolist(),
            "slices": {
                name: {
                    **asdict(score(part, classes, self.scores.threshold)),
                    "map50_interval": intervals(part, classes)[None],
                    "resampled": unit_of(part),
                }
                for name, part in slices(matches).items()
            },
        }
        for name, fields in self.fields["classes"].items():
            fields["map50_interval"] = spread[name]

    def rows(self) -> list[list[Any]]:
        """The cells under `HEADER`."""
        parts = [
            ("all", self.fields),
            *self.fields["classes"].items(),
            *self.fields["slices"].items(),
        ]
        return [
            [
                name,
                *(f"{part[key]:.3f}" for key in ("map50", "map50_95", "precision", "recall")),
                part.get("images", ""),
                part["boxes"],
                "{:.3f} to {:.3f}".format(*part["map50_interval"])
                + " *" * (part.get("resampled", self.fields["resampled"]) == "images"),
            ]
            for name, part in parts
        ]

    def note(self) -> str:
        return (
            "Intervals resample recordings. * Under ten recordings: images were resampled, which"
            " understates the spread."
        )

    def page(self, title: str, synthetic: bool) -> str:
        axes = chart("recall", "precision")
        curves = precision_curves(self.matches, self.classes)
        lines = {name: axes.plot(np.linspace(0, 1, len(c)), c)[0] for name, c in curves.items()}
        return render(
            "evaluation.html",
            title=title,
            synthetic=synthetic,
            scores=self.scores,
            header=HEADER,
            rows=self.rows(),
            note=self.note(),
            classes=self.classes,
            confusion=self.mistakes.confusion.tolist(),
            curves=embedded(axes),
            legend=[(name, to_hex(line.get_color())) for name, line in lines.items()],
            false_alarms=list(map(self._photo, self.mistakes.false_alarms[:SHOWN_MISTAKES])),
            confused=list(map(self._photo, self.mistakes.confused[:SHOWN_MISTAKES])),
            misses=list(map(self._photo, self.mistakes.misses[:SHOWN_MISTAKES])),
        )

    def _photo(self, mistake: Mistake) -> dict[str, Any]:
        labels = [Mark("truth", "", box[1:]) for box in mistake.sample.boxes]
        text = f"{self.classes[mistake.label]} {mistake.confidence:.2f}"
        if mistake.actual is not None:
            text += f", labelled {self.classes[mistake.actual]}"
        return photo(mistake.sample, [*labels, Mark("wrong", text, mistake.box)])
