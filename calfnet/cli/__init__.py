"""The `calfnet` command. Commands import their work when they run, so `--help` is instant."""

import importlib
import importlib.util
from typing import Any

import click

from calfnet.cli.jobs import enter_submitters_folder
from calfnet.errors import CalfnetError

# Each command is the function of the same name in a module of this package.
COMMANDS = {
    "bench": "bench",
    "compare": "evaluation",
    "data": "data",
    "doctor": "services",
    "down": "services",
    "eval": "evaluation",
    "explain": "evaluation",
    "export": "export",
    "info": "models",
    "monitor": "monitor",
    "predict": "predict",
    "promote": "registry",
    "prune": "training",
    "report": "evaluation",
    "rollback": "registry",
    "score": "monitor",
    "sweep": "sweep",
    "sweeps": "sweeps",
    "train": "training",
    "ui": "services",
    "up": "services",
}


class Commands(click.Group):
    """Finds commands by name, and turns a `CalfnetError` into one line and exit status 1."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"calfnet.cli.{COMMANDS[cmd_name]}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            enter_submitters_folder()
            return super().invoke(ctx)
        except CalfnetError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            if importlib.util.find_spec("torch") or not error.name:
                raise
            raise click.ClickException(
                f"this needs {error.name}, which the monitor's small install lacks. It runs"
                " monitor, predict, score and bench on a file from `calfnet export`."
            ) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="calfnet")
def main() -> None:
    """Make small, fast detectors of calf behaviour and cow mounting.

    Example: calfnet sweep --data barn/data.yaml
    """
