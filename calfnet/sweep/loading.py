"""From a recipe's name or file, and `--set` pairs, to checked settings."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calfnet.assignments import Tree, assigned, merged
from calfnet.errors import CalfnetError, nearest
from calfnet.progress import say
from calfnet.sweep.recipe import STAGES, Range, Recipe
from calfnet.training.settings import FINE_TUNING_RATE, Training
from calfnet.typed_settings import checked, options_in
from calfnet.yaml_files import read_yaml

if TYPE_CHECKING:
    from calfnet.data.dataset import Dataset

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}
FILE_KEYS = ("data", "model", "weights", "footage", "teacher")
PROJECT_FILE = Path("calfnet.yaml")


def choose_recipe(recipe: str | None, data: str | None) -> str:
    """The recipe that a command line means."""
    if recipe or data:
        return recipe or "default"
    return str(PROJECT_FILE) if PROJECT_FILE.is_file() else "demo"


def load_recipe(source: str, assignments: Sequence[str] = (), **options: Any) -> Recipe:
    """Read a recipe, then apply `key=value` assignments, then those `options` that are given."""
    tree = assigned(_read(source), assignments)
    tree |= {k: list(v) if isinstance(v, tuple) else v for k, v in options.items() if v}
    if champion := re.match(r"models:/calfnet-([\w.-]+)", str(tree.get("model"))):
        tree.setdefault("task", champion[1])
    if tree.get("weights"):
        tree = merged({"dense": {"learning_rate": str(FINE_TUNING_RATE)}}, tree)
    searched: Tree = {}
    for stage in STAGES:
        tree[stage] = _without_searched(tree.get(stage), stage, searched)
    recipe = checked(_with_profile(tree), Recipe)
    settings = {key: _typed(key, each) for key, each in (recipe.search.settings | searched).items()}
    return replace(recipe, search=replace(recipe.search, settings=settings))


def dataset_of(recipe: Recipe) -> "Dataset":
    """The recipe's data, whose full path and size open the log."""
    from calfnet.store.datasets import resolve_dataset

    if not recipe.data:
        raise CalfnetError("the recipe names no data. Give --data.")
    dataset, path = resolve_dataset(recipe.data), Path(recipe.data).expanduser()
    train, val, test = (len(dataset.split(name)) for name in ("train", "val", "test"))
    say(
        f"Data: {path.resolve() if path.exists() else recipe.data}, with {len(dataset.samples)}"
        f" images ({train} train, {val} validation, {test} test)"
    )
    if not val:
        raise CalfnetError(
            "models are judged on validation frames, and the data has none labelled."
        )
    return dataset


def _without_searched(value: Any, key: str, searched: Tree) -> Any:
    """Move each training setting that has a list or a range to `searched`."""
    if isinstance(value, dict):
        inner = {k: _without_searched(v, f"{key}.{k}", searched) for k, v in value.items()}
        return {name: each for name, each in inner.items() if f"{key}.{name}" not in searched}
    if "." in key and (isinstance(value, list) or "," in value or ".." in value):
        searched[key] = options_in(value, key)
    return value


def _typed(key: str, options: Sequence[Any]) -> tuple[Any, ...]:
    stage, *path = key.split(".")
    if stage not in STAGES or not options:
        raise CalfnetError(f"{key} needs one value or more, for a training setting.")

    def typed(option: Any) -> Any:
        if isinstance(option, dict):
            low, high = typed(option.get("low")), typed(option.get("high"))
            if isinstance(low, bool | str):
                raise CalfnetError(f"{key} is no number, so it takes a list and not a range.")
            return Range(low, high)
        found = checked(assigned({}, [f"{'.'.join(path)}={option}"]), Training, f"{stage}.")
        return functools.reduce(getattr, path, found)

    return tuple(map(typed, options))


def _with_profile(tree: Tree) -> Tree:
    """A profile says which runtime, precision and threads it was measured in."""
    if not (isinstance(best := tree.get("best"), dict) and isinstance(best.get("profile"), str)):
        return tree
    if best["profile"] in ("", "null", "~"):
        return tree
    from calfnet.deploy.profiling import load_profile

    profile = load_profile(best["profile"])
    own = {key: str(getattr(profile, key)) for key in ("runtime", "precision", "threads")}
    for key in (key for key in own if best.get(key, own[key]) != own[key]):
        raise CalfnetError(f"best.{key} is {best[key]}, but the profile's {key} is {own[key]}.")
    return merged(tree, {"best": own})


def _own(source: str) -> Tree:
    path = BUILT_IN.get(source) or Path(source).expanduser()
    if not path.is_file():
        raise CalfnetError(
            f"{source!r} is neither a file nor a recipe{nearest(source, BUILT_IN)}"
            f" The recipes are {', '.join(BUILT_IN)}."
        )
    tree = read_yaml(path.read_bytes(), source) or {}
    if not isinstance(tree, dict):
        raise CalfnetError(f"{source} must hold settings, one `key: value` a line.")
    best = tree["best"] if isinstance(tree.get("best"), dict) else {}

    def beside(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(beside, value))
        is_there = isinstance(value, str) and value and (path.parent / value).exists()
        return str(path.parent / value) if is_there else value

    for part, keys in ((tree, FILE_KEYS), (best, ("profile",))):
        part.update({key: beside(part[key]) for key in keys if key in part})
    return tree


def _read(source: str) -> Tree:
    """A file's settings lie over those of the built-in recipe that its `recipe` key names."""
    tree = _own(source)
    base = tree.pop("recipe", source if source in BUILT_IN else "default")
    if not isinstance(base, str) or base not in BUILT_IN:
        raise CalfnetError(f"{source}: recipe is {base!r}, not one of {', '.join(BUILT_IN)}.")
    return merged(_own(base), tree)
