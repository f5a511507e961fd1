"""Settings as users write them, in a file or as `--set key=value`."""

from collections.abc import Mapping, Sequence
from typing import Any

from calfnet.errors import CalfnetError
from calfnet.yaml_files import read_yaml

Tree = dict[str, Any]
"""Every value stays text until its field's type reads it, so a name like 007 or "no" is kept."""


def assigned(tree: Tree, assignments: Sequence[str]) -> Tree:
    """`tree`, with each `key=value` laid over it. A dotted key names a nested setting."""
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise CalfnetError(f"--set {assignment}: write it as key=value, as in dense.epochs=50.")
        value: Any = read_yaml(text, f"--set {key}") if text.lstrip()[:1] in ("[", "{") else text
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        tree = merged(tree, value)
    return tree


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> Tree:
    both = {**under, **over}
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(under.get(key), dict):
            both[key] = merged(under[key], value)
    return both
