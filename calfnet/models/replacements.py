"""Modules that stand in for those that a blueprint's rows build: activations, and skipped layers.

A blueprint's key `replaced` maps a module's name, such as `model.9.cv1.act`, to one of `KINDS`.
"""

from collections.abc import Mapping

from torch import nn
from ultralytics.nn.tasks import DetectionModel

KINDS = {kind.__name__: kind for kind in (nn.Identity, nn.ReLU, nn.SiLU)}


def replace_modules(network: DetectionModel, replaced: Mapping[str, str]) -> None:
    """Change the network in place, and its blueprint with it, so that a weights file has both."""
    present = {name for name, _ in network.named_modules(remove_duplicate=False)}
    # Inner modules go first, and those of a layer that has since been dropped are forgotten.
    for name in sorted(present & replaced.keys(), reverse=True):
        network.set_submodule(name, KINDS[replaced[name]]())
        earlier = network.yaml.get("replaced", {})
        kept = {key: kind for key, kind in earlier.items() if not key.startswith(f"{name}.")}
        network.yaml["replaced"] = kept | {name: replaced[name]}
