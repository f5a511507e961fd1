"""Another activation for a trained network."""

from torch import nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.models.replacements import replace_modules
from calfnet.pruning.settings import Activation

KINDS: dict[Activation, type[nn.Module]] = {"relu": nn.ReLU, "silu": nn.SiLU}


def set_activation(network: DetectionModel, activation: Activation) -> None:
    """Put `activation` in the place of every other one, and change no weight."""
    others = tuple(kind for name, kind in KINDS.items() if name != activation)
    modules = network.named_modules(remove_duplicate=False)
    names = [name for name, module in modules if isinstance(module, others)]
    replace_modules(network, dict.fromkeys(names, KINDS[activation].__name__))
