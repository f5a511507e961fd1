"""What sparsity training and pruning have done to a network, as charts."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from calfnet.evaluation.pages import chart
from calfnet.models.detector import Detector
from calfnet.models.weights import widths_of
from calfnet.pruning.layers import scale_names


def scales_chart(histograms: Mapping[str, Sequence[int]]) -> Axes:
    """Each of `scale_histogram`'s results, under its name."""
    axes = chart("BatchNorm scale, absolute", "channels")
    for name, counts in histograms.items():
        axes.stairs(counts, np.arange(len(counts) + 1) / 100, label=name)
    axes.set_yscale("symlog")
    axes.legend(frameon=False, fontsize=8)
    return axes


def channels_chart(dense: Detector, pruned: Mapping[str, Detector]) -> Axes:
    """The width of each convolution. One pruned model is drawn as bars, and several as lines."""
    axes, full = chart("layer", "channels", (10.5, 2.8)), _widths(dense)
    axes.bar(range(len(full)), list(full.values()), color="lightgrey", label="unpruned")
    for name, model in pruned.items():
        widths = _widths(model)
        kept = [widths.get(layer, 0) for layer in full]
        if len(pruned) == 1:
            axes.bar(range(len(full)), kept, label=name)
        else:
            axes.step(range(len(full)), kept, where="mid", linewidth=1, label=name)
    layers = [name.split(".")[1] for name in full]
    # A layer of one convolution has no room for a label.
    starts = {layer: layers.index(layer) for layer in layers if layers.count(layer) > 1}
    axes.set_xticks(list(starts.values()), [*list(starts)[:-1], "head"], size=8)
    axes.margins(x=0.005)
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return axes


def _widths(detector: Detector) -> dict[str, int]:
    """Detect's towers go by their scale, since dropping one renumbers the others."""
    scales, head = scale_names(detector.network), len(detector.network.model) - 1
    tower = re.compile(rf"(?<=^model\.{head}\.cv[23]\.)\d")
    widths = widths_of(detector.network)
    return {tower.sub(lambda level: scales[int(level[0])], name): widths[name] for name in widths}
