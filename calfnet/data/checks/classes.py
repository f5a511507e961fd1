"""One list of classes for several sources, matched by name, and renamed, merged or dropped."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

from calfnet.errors import CalfnetError


def unify_classes(
    found: Iterable[str], rename: Mapping[str, str], drop: Collection[str]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes, and the label of each name in `found` that is kept."""
    names = [name for name in dict.fromkeys(found) if name]
    for name in (*rename, *drop):
        if name not in names:
            close = get_close_matches(name, names, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"They have {', '.join(names)}."
            raise CalfnetError(f"The labels have no class {name!r}. {hint}")
    final = {name: rename.get(name, name) for name in names if name not in drop}
    classes = tuple(dict.fromkeys(final.values()))
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(re.sub(r"[\s_-]+", " ", name.casefold()), name)
        if other != name:
            raise CalfnetError(
                f"The classes {other!r} and {name!r} differ only in how they are typed. Merge them "
                "with `calfnet data import --rename OLD=NEW`, or rename one to keep them apart."
            )
    return classes, {name: classes.index(target) for name, target in final.items()}
