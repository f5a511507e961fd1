"""The blocks of the mounting detector, reconstructed from its paper's text."""

from torch import Tensor, nn
from ultralytics.nn.modules import C3, C3Ghost, Conv, Detect, DWConv

LIGHT_TOWER_WIDTH = 48


class MBConv(nn.Module):
    """Expand, filter each channel, weigh the channels by SE, and project."""

    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        from torchvision.ops import SqueezeExcitation  # It would double most commands' start.

        super().__init__()
        wide = inputs * expansion
        self.layers = nn.Sequential(
            *self.widening(inputs, wide, stride),
            SqueezeExcitation(wide, max(8, inputs // 4), activation=nn.SiLU),
            Conv(wide, outputs, act=False),
        )
        self.is_residual = stride == 1 and inputs == outputs

    @staticmethod
    def widening(inputs: int, wide: int, stride: int) -> list[nn.Module]:
        return [Conv(inputs, wide), DWConv(wide, wide, 3, stride)]

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features) if self.is_residual else self.layers(features)


class FusedMBConv(MBConv):
    """MBConv with one full convolution for its first two, which is faster on large maps."""

    @staticmethod
    def widening(inputs: int, wide: int, stride: int) -> list[nn.Module]:
        return [Conv(inputs, wide, 3, stride)]


def c3_eca(inputs: int, outputs: int, ghost: bool) -> nn.Module:
    """YOLOv5's neck block followed by ECA; with `ghost`, it has three Ghost bottlenecks."""
    from timm.layers import EcaModule  # timm takes a second or two to import.

    block = C3Ghost(inputs, outputs, 3) if ghost else C3(inputs, outputs, 1, shortcut=False)
    return nn.Sequential(block, EcaModule(outputs))


def lighten(head: Detect) -> None:
    """Give each tower one depthwise-separable convolution in place of two full ones."""
    for towers in (head.cv2, head.cv3):
        for level, tower in enumerate(towers):
            inputs = tower[0].conv.in_channels
            towers[level] = nn.Sequential(
                DWConv(inputs, inputs, 3),
                Conv(inputs, LIGHT_TOWER_WIDTH),
                nn.Conv2d(LIGHT_TOWER_WIDTH, tower[-1].out_channels, 1),
            )
    head.bias_init()
