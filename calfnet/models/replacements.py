"""Modules that stand in for those that a blueprint's rows build: activations, and skipped layers.

A blueprint's key `replaced` maps a module's name, such as `model.9.cv1.act`, to a kind: `Identity`,
an activation such as `ReLU`, or `LeakyReLU(0.1)` with its slope.
"""

import re
from collections.abc import Mapping

from torch import nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.errors import CalfnetError

ACTIVATIONS = (nn.SiLU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.Mish, nn.GELU, nn.ELU)
KINDS = {kind.__name__: kind for kind in (nn.Identity, *ACTIVATIONS)}


def kind_of(module: nn.Module) -> str:
    """As `replaced` names it."""
    slope = f"({module.negative_slope})" if isinstance(module, nn.LeakyReLU) else ""
    return type(module).__name__ + slope


def replace_modules(network: DetectionModel, replaced: Mapping[str, str]) -> None:
    """Change the network in place, and its blueprint with it, so that a weights file has both."""
    present = {name for name, _ in network.named_modules(remove_duplicate=False)}
    # Inner modules go first, and those of a layer that has since been dropped are forgotten.
    for name in sorted(present & replaced.keys(), reverse=True):
        network.set_submodule(name, _module_of(replaced[name], name))
        earlier = network.yaml.get("replaced", {})
        kept = {key: kind for key, kind in earlier.items() if not key.startswith(f"{name}.")}
        network.yaml["replaced"] = kept | {name: replaced[name]}


def _module_of(kind: str, name: str) -> nn.Module:
    if leaky := re.fullmatch(r"LeakyReLU\((\d+\.?\d*(e-\d+)?)\)", kind):
        return nn.LeakyReLU(float(leaky[1]))
    if kind not in KINDS:
        raise CalfnetError(
            f"the model has {kind} as {name}, in the place of what its YAML builds. calfnet can put"
            f" only these there: {', '.join(KINDS)}."
        )
    return KINDS[kind]()
