"""From a trained detector to a pruned one: `calfnet prune`'s steps, up to the fine-tuning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from calfnet.data.dataset import Dataset, Sample
from calfnet.data.letterbox import Shape, input_shape
from calfnet.errors import CalfnetError
from calfnet.models.detector import Detector, size_of
from calfnet.models.provenance import trained_on
from calfnet.progress import say
from calfnet.pruning.activation import set_activation, with_activation
from calfnet.pruning.groups import say_whole_blocks
from calfnet.pruning.layers import scale_names
from calfnet.pruning.profile import Profile
from calfnet.pruning.prune import Pruner, outline
from calfnet.pruning.settings import NOTHING, Activation, Cut, parts_of
from calfnet.training.loop import fitness, validation_metrics

# A model is as good as its parent if its fitness is no further below.
MARGIN = 0.015
# Another activation is taken if it leaves less than this share of the parent's time.
WORTHWHILE = 0.98
CORRECTIONS = 3


@dataclass(frozen=True, kw_only=True)
class Request:
    cut: Cut
    drop: str | None = None
    activation: Activation | None = None
    """For a latency budget, these two are searched where they are not given."""
    may_train: bool = True
    """Whether that search may train a model without P2, to see if it gives a better cut."""
    profile: Profile | None = None
    measure: Callable[[Detector], float] | None = None
    """A detector's real milliseconds, if the profile is of this machine."""
    seed: int = 0


def cut_to_fit(
    parent: Detector, dataset: Dataset, request: Request, adapt: Callable[[Detector], Detector]
) -> Detector:
    """The parent, cut and refitted. `adapt` trains a model that has lost a scale or blocks."""
    say_whole_blocks(parent.network)
    parent, images = trained_on(parent, dataset), dataset.split("train")
    request = replace(request, cut=replace(request.cut, of_gflops=size_of(parent)["gflops"]))
    activation, drops = _choices(parent, input_shape(dataset.sizes, parent.imgsz), request)
    drops = _within_reach(drops, _sketch(parent, activation), images, request)

    def cut_without(drop: str) -> Detector:
        detector = parent
        if parts_of(drop):
            say(f"Dropping {drop}, and training the rest to do without")
            detector = Pruner(detector, images, request.seed).shallower(drop)
        if activation:
            say(f"Changing the activation to {activation}")
            detector = with_activation(detector, activation, images, request.seed)
        return _cut(adapt(detector) if parts_of(drop) else detector, images, request)

    def accuracy(detector: Detector) -> float:
        return fitness(validation_metrics(detector, dataset))

    first = cut_without(drops[0])
    if len(drops) == 1 or not (request.may_train and dataset.split("val")):
        return first
    if (reached := accuracy(first)) >= accuracy(parent) - MARGIN:
        return first
    second = cut_without(drops[1])
    return second if accuracy(second) > reached else first


def _choices(
    parent: Detector, shape: Shape, request: Request
) -> tuple[Activation | None, list[str]]:
    """The activation, and what to try dropping: as asked, or else as a latency budget needs."""
    profile, cut, activation = request.profile, request.cut, request.activation
    drops = [request.drop or NOTHING]
    if not (profile and cut.max_ms and cut.method == "reconstruction"):
        return activation, drops
    if (own := profile.predict(parent, shape)) <= cut.max_ms:
        return activation, drops
    if not activation and profile.predict(_sketch(parent, "relu"), shape) < WORTHWHILE * own:
        activation = "relu"
    # The cut itself drops a scale that detects little. P2 detects much that P3 could learn to.
    finest, *others = scale_names(parent.network)
    return activation, drops + [finest] * bool(not request.drop and finest == "P2" and others)


def _within_reach(
    drops: list[str], parent: Detector, images: Sequence[Sample], request: Request
) -> list[str]:
    """Refuse, before any training, a budget that even the last of `drops` cannot meet."""
    reachable = []
    for drop in drops:
        try:
            outline(parent, drop, request.profile, images).check(request.cut)
            reachable.append(drop)
        except CalfnetError:
            if drop == drops[-1] and not reachable:
                raise
    return reachable


def _sketch(parent: Detector, activation: Activation | None) -> Detector:
    """As fast as the parent would be with `activation`, and not repaired."""
    sketch = parent.copy()
    if activation:
        set_activation(sketch.network, activation)
    return sketch


def _cut(parent: Detector, images: Sequence[Sample], request: Request) -> Detector:
    pruner, cut = Pruner(parent, images, request.seed, request.profile), request.cut
    goals = [f"sp {cut.sp:.3g}"] * (cut.sp > 1 or not cut.max_ms)
    goals += [f"{cut.max_ms:g} ms"] if cut.max_ms else []
    say(f"Cutting to {' and '.join(goals)} with {cut.method}" + ", and refitting" * cut.refit)
    if request.measure and request.profile and (budget := cut.max_ms):
        # The profile can be a tenth out, which the cut's real time corrects.
        for _ in range(CORRECTIONS):
            trial = pruner.prune(replace(cut, refit=False))
            if (measured := request.measure(trial)) <= budget:
                break
            predicted = request.profile.predict(trial, pruner.shape)
            cut = replace(cut, max_ms=max(predicted * budget / measured, pruner.least_ms(cut)))
    return pruner.prune(cut)
