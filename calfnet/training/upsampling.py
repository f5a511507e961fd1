"""The neck's upsampling, done after the convolution that follows it.

A neck upsamples a coarse map, joins it to a fine one, and mixes the two by 1 x 1 convolutions.
Those commute with upsampling, so the coarse map can be mixed first, at a quarter of the positions,
and the joined tensor, the largest in the network, is never made.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import Concat
from ultralytics.nn.tasks import DetectionModel

from calfnet.models.blocks import SplitC2f


def defer_upsampling(network: DetectionModel) -> None:
    """Rewire a network for training. It computes the same, with the same parameters."""
    layers = list(network.model)
    for grow, join, mix in zip(layers, layers[1:], layers[2:], strict=False):
        if (
            isinstance(grow, nn.Upsample)
            and (grow.mode, grow.scale_factor) == ("nearest", 2)
            and isinstance(join, Concat)
            and isinstance(mix, SplitC2f)
            and (join.f[:-1], mix.f) == ([-1], -1)
            and not {grow.i, join.i} & set(network.save)
        ):
            grow.__class__ = join.__class__ = nn.Identity  # type: ignore[assignment]
            mix.cv0.conv.__class__ = mix.cv1.conv.__class__ = _MixThenUpsample


class _MixThenUpsample(nn.Conv2d):
    def forward(self, maps: list[Tensor]) -> Tensor:  # type: ignore[override]
        widths = [each.shape[1] for each in maps]
        coarse, fine = map(torch.conv2d, maps, self.weight.split(widths, 1))
        return fine.add_(functional.interpolate(coarse, scale_factor=2))
