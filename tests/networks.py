"""Comparing networks."""

import torch

IMAGES = torch.rand(4, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def enlivened(network, images=IMAGES):
    """Give a fresh network's BatchNorm real statistics: without them its output is all bias."""
    norms = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for norm in norms:
            norm.momentum = 1.0
            norm.weight.uniform_(0.2, 0.6, generator=generator)
        network.train()(images)
    return network.eval()


def outputs(network):
    with torch.no_grad():
        return network(IMAGES)[0]


def same_weights(first, second):
    ours, theirs = first.network.state_dict(), second.network.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
