"""From a recipe's name or file, and `--set` pairs, to checked settings."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from calfnet.errors import CalfnetError, nearest
from calfnet.sweep.recipe import Recipe
from calfnet.training.settings import FINE_TUNING_RATE

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}
PROJECT_FILE = Path("calfnet.yaml")
PATH_KEYS = ("data", "model", "weights")

Tree = dict[str, Any]


def choose_recipe(recipe: str | None, data: str | None) -> str:
    """The recipe that a command line means."""
    if recipe or data:
        return recipe or "default"
    return str(PROJECT_FILE) if PROJECT_FILE.is_file() else "demo"


def load_recipe(source: str, assignments: Sequence[str] = (), **options: str | None) -> Recipe:
    """Read a recipe, then apply `key=value` assignments, then those `options` that are given."""
    tree = _read(source)
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise CalfnetError(f"--set {assignment}: write it as key=value, as in dense.epochs=50.")
        value: Any = _parse(text, f"--set {key}") if text.lstrip()[:1] in ("[", "{") else text
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        tree = _merged(tree, value)
    tree |= {key: value for key, value in options.items() if value is not None}
    tree = _shaped(tree, Recipe, "")
    if tree.get("weights"):
        tree = _merged({"dense": {"learning_rate": FINE_TUNING_RATE}}, tree)
    try:
        return pydantic.TypeAdapter(Recipe).validate_python(tree)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(part for part in fault["loc"] if isinstance(part, str))
        raise CalfnetError(f"{key} is {fault['input']!r}. {fault['msg']}.") from error


def _own(source: str) -> Tree:
    path = BUILT_IN.get(source) or Path(source).expanduser()
    if not path.is_file():
        raise CalfnetError(
            f"{source!r} is neither a file nor a recipe{nearest(source, BUILT_IN)}"
            f" The recipes are {', '.join(BUILT_IN)}."
        )
    tree = _parse(path.read_bytes(), source) or {}
    if not isinstance(tree, dict):
        raise CalfnetError(f"{source} must hold settings, one `key: value` a line.")
    for key in PATH_KEYS:
        if isinstance(tree.get(key), str) and tree[key] and (path.parent / tree[key]).exists():
            tree[key] = str(path.parent / tree[key])
    return tree


def _read(source: str) -> Tree:
    """A file's settings lie over those of the built-in recipe that its `recipe` key names."""
    tree = _own(source)
    base = tree.pop("recipe", source if source in BUILT_IN else "default")
    if not isinstance(base, str) or base not in BUILT_IN:
        raise CalfnetError(f"{source}: recipe is {base!r}, not one of {', '.join(BUILT_IN)}.")
    return _merged(_own(base), tree)


def _parse(text: str | bytes, where: str) -> Any:
    # Every value stays text until its field's type reads it, so a name like 007 or "no" is kept.
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise CalfnetError(f"{where} is not YAML: {' '.join(str(error).split())}") from error


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> Tree:
    merged = {**under, **over}
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(under.get(key), dict):
            merged[key] = _merged(under[key], value)
    return merged


def _shaped(value: Any, kind: Any, path: str) -> Any:
    """Refuse unknown keys, split `1,2` where a list belongs, and read an empty value as none."""
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        kinds = typing.get_type_hints(kind)
        for key in value.keys() - kinds.keys():
            known = [f"{path}{name}" for name in _keys(kind)]
            same = [name for name in known if name.endswith(f".{key}")]
            hint = f"; did you mean {same[0]!r}?" if same else nearest(f"{path}{key}", known)
            raise CalfnetError(f"there is no setting {path}{key}{hint}")
        return {key: _shaped(item, kinds[key], f"{path}{key}.") for key, item in value.items()}
    if typing.get_origin(kind) is tuple and isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    if type(None) in typing.get_args(kind) and value in ("", "null", "~"):
        return None
    return value


def _keys(kind: Any) -> list[str]:
    return [
        f"{name}{rest}"
        for name, inner in typing.get_type_hints(kind).items()
        for rest in [
            "",
            *(f".{key}" for key in (dataclasses.is_dataclass(inner) and _keys(inner)) or []),
        ]
    ]
