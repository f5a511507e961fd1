"""Reading a pickled checkpoint as data, whichever release's classes it names.

PyTorch's restricted unpickler does the reading. Every class or function that the file names is
given to it as an inert record, so no code that the file chooses is run, not even a constructor.
"""

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from ultralytics.nn import modules
from ultralytics.nn.modules import block

from calfnet.errors import CalfnetError

# Classes are found by name alone, since releases have moved them from one module to another.
LIBRARIES = {"torch": (nn,), "ultralytics": (modules, block)}

_lock = threading.Lock()


class Pickled:
    """An object of the class `path`, of which only the attributes are kept."""

    path = ""
    state: dict[str, Any] = {}  # noqa: RUF012

    def __new__(cls, *arguments: Any) -> "Pickled":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state if isinstance(state, dict) else {}

    @property
    def children(self) -> dict[str, Any]:
        """Its submodules, if it is a module."""
        return self.state.get("_modules", {})


def read_pickle(path: Path) -> Any:
    """What `torch.save` wrote to exactly this file."""
    try:
        with _no_allowed_globals(), path.open("rb") as file:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
            records: dict[str, Any] = {n: type("Pickled", (Pickled,), {"path": n}) for n in names}
            # Releases 8.0 to 8.2 saved with dill where it was installed, which names types thus.
            records["dill._dill._load_type"] = lambda name: Pickled
            torch.serialization.add_safe_globals([Pickled, *((r, n) for n, r in records.items())])
            file.seek(0)
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CalfnetError(
            f"{path} holds objects that PyTorch's restricted loader refuses, so it is not as"
            " Ultralytics' trainer wrote it. Use the trainer's best.pt."
        ) from error
    except Exception as error:  # A damaged archive or pickle can raise anything.
        raise CalfnetError(f"{path} is no whole PyTorch checkpoint: {error}") from error


@contextmanager
def _no_allowed_globals() -> Iterator[None]:
    """PyTorch keeps one list for the process, in which Ultralytics' loader leaves its classes."""
    with _lock:
        earlier = torch.serialization.get_safe_globals()
        torch.serialization.clear_safe_globals()
        try:
            yield
        finally:
            torch.serialization.clear_safe_globals()
            torch.serialization.add_safe_globals(earlier)


def revived(saved: Pickled) -> nn.Module:
    """A layer of PyTorch's or Ultralytics' with the saved attributes, running today's code."""
    library, name = saved.path.partition(".")[0], saved.path.rpartition(".")[2]
    found = (getattr(module, name, None) for module in LIBRARIES.get(library, ()))
    kind = nn.Identity if name == "Silence" else next(filter(None, found), None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise CalfnetError(f"it has a block that is not in Ultralytics: {saved.path}.")
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    children = {key: child and revived(child) for key, child in saved.children.items()}
    # Hooks and patched methods are inert too. The new module's own take their place.
    state = {
        key: value
        for key, value in saved.state.items()
        if key in ("_parameters", "_buffers")
        or not (key in vars(layer) or isinstance(value, Pickled))
    }
    layer.__setstate__(state | {"_modules": children})
    return layer
