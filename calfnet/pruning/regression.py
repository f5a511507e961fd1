"""The rows and sums that a convolution's weighted regression is made of."""

import torch
from torch import Tensor, nn

# Of a symmetric product, only the bands of this many rows are computed, up to the diagonal.
BAND = 192


def rows_of(maps: Tensor) -> Tensor:
    """One row for each image, row and column. It is a view if the channels are last."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def patches(layer: nn.Conv2d, inputs: Tensor, positions: Tensor) -> Tensor:
    """What `layer` reads at `positions`, with columns in the order of its flattened kernel."""
    count, _, height, width = inputs.shape
    # For each position of the output and each tap, the input's row, or -1 in the padding.
    windows = torch.arange(count * height * width, dtype=torch.int32, device=inputs.device)
    down, across = map(int, layer.padding)
    windows = nn.functional.pad(
        windows.view(count, height, width), (across,) * 2 + (down,) * 2, value=-1
    )
    for axis, size in enumerate(layer.kernel_size):
        windows = windows.unfold(1 + axis, size, layer.stride[axis])
    read = windows[torch.unravel_index(positions, windows.shape[:3])].flatten()
    values = rows_of(inputs).index_select(0, read.clamp(min=0))
    values.index_fill_(0, (read < 0).nonzero()[:, 0], 0)
    return values.view(len(positions), -1, values.shape[1]).mT.flatten(1)


def centred(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`rows` less their weighted mean, scaled for a weighted regression, and that mean."""
    mean = weights @ rows / len(rows)
    return (rows - mean).mul_((weights / len(rows)).sqrt()[:, None]), mean


def channel_moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance. BatchNorm's kernel is much quicker than `var_mean`."""
    return torch.batch_norm_update_stats(maps, None, None, 0)


class Covariance:
    """A weighted covariance, of rows that come a few at a time."""

    def __init__(self) -> None:
        self.weight = 0.0

    def add(self, rows: Tensor, weights: Tensor) -> None:
        if not self.weight:
            # Sums are taken about a first estimate of the mean, so that little cancels.
            self.origin = weights @ rows / weights.sum()
            self.sum = torch.zeros_like(self.origin)
            self.products = rows.new_zeros(rows.shape[1], rows.shape[1])
        roots = weights.sqrt()
        scaled = (rows - self.origin).mul_(roots[:, None])
        self.weight += weights.sum().item()
        self.sum += roots @ scaled
        add_lower_products(self.products, scaled)

    def matrix(self) -> Tensor:
        mean = self.sum / self.weight
        lower = (self.products / self.weight).addr_(mean, mean, alpha=-1).tril_()
        return (lower + lower.tril(-1).T).cpu()


def add_lower_products(total: Tensor, rows: Tensor) -> Tensor:
    """Add `rows.T @ rows` to the lower triangle of `total`, which is all that Cholesky reads."""
    for start in range(0, len(total), BAND):
        end = start + BAND
        total[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])
    return total
