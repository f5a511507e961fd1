"""The one reader of YAML that users write."""

from typing import Any

import yaml

from calfnet.errors import CalfnetError

# With its aliases written out, a text may be this many characters longer, or this many times.
SPARE_CHARACTERS, GROWTH = 100_000, 10


def read_yaml(text: str | bytes, where: str) -> Any:
    """Dicts, lists and text, or None for an empty document. Messages start with `where`.

    Every scalar stays text, so a name may be `no` or `007`. Anchors and merge keys work.
    """
    room = SPARE_CHARACTERS + GROWTH * len(text)

    def refuse(node: yaml.Node, reason: str) -> CalfnetError:
        return CalfnetError(f"{where} line {node.start_mark.line + 1}: {reason}.")

    def value_of(node: yaml.Node) -> Any:
        nonlocal room
        if (room := room - 1 - len(node.value)) < 0:
            raise refuse(node, "its aliases expand too far. Write the values out")
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item) for item in node.value]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise refuse(key, "a key must be text, not a list or a mapping")
            if key.value in own:
                raise refuse(key, f"the key {key.value!r} is repeated. Give it once")
            value = value_of(item)
            if key.value != "<<" or key.style:
                own[key.value] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise refuse(key, "<< merges mappings, and this is not one")
                merged.update((name, base[name]) for name in base if name not in merged)
        return merged | own

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return root and value_of(root)
    except RecursionError as error:
        raise CalfnetError(f"{where} is nested too deeply, or an alias holds itself.") from error
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        for stream in ("unicode", "byte"):
            reason = reason.replace(f'in "<{stream} string>",', "at")
        raise CalfnetError(f"{where} is not YAML: {reason}") from error
