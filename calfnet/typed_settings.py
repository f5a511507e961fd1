"""From a tree of settings as users wrote them to checked dataclasses."""

import dataclasses
import re
import typing
from typing import Any

import pydantic

from calfnet.assignments import Tree
from calfnet.errors import CalfnetError, nearest


def checked[Settings](tree: Tree, kind: type[Settings], path: str = "") -> Settings:
    """The dataclass that `tree` describes. Messages name a setting with `path` before it."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(_shaped(tree, kind, path))
    except pydantic.ValidationError as error:
        fault, known = error.errors()[0], _keys(kind)
        names = [part for part in fault["loc"] if isinstance(part, str)]
        keys = (".".join(names[:count]) for count in range(len(names), 0, -1))
        key = next((key for key in keys if key in known), "")
        raise CalfnetError(f"{path}{key} is {fault['input']!r}. {fault['msg']}.") from error


def options_in(value: str | list[Any], key: str) -> list[Any]:
    """The items of a list such as `0, 1..5`. A range becomes a mapping of `low` and `high`."""
    items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
    has_zeros = any(re.match(r"0\d", item) for item in items[1:] if isinstance(item, str))
    if has_zeros or (isinstance(value, str) and re.fullmatch(r"\s*0,\d+(\.\..*)?\s*", value)):
        raise CalfnetError(
            f"{key} is {','.join(map(str, items))}, which could be one number with a comma in it,"
            " or a list. Write a number as 0.001 or 1000, and a list as [0, 1]."
        )
    return [
        dict(zip(("low", "high"), item.split("..", 1), strict=True))
        if isinstance(item, str) and re.fullmatch(r"[\d.eE+-]*\d *\.\. *\d[\d.eE+-]*", item)
        else item
        for item in items
    ]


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
    if typing.get_origin(kind) is tuple and isinstance(value, str | list):
        return options_in(value, path.rstrip("."))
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
