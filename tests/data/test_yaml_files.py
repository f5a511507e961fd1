import numpy as np
import pytest
import yaml

from calfnet.errors import CalfnetError
from calfnet.yaml_files import read_yaml

MERGED = "a: &a {x: p, y: q}\nb: &b {y: r, z: s}\nc: {x: t, <<: [*a, *b]}\nd: [*a, *a]\n'<<': u\n"


def test_scalars_stay_text():
    assert read_yaml(b"a: [no, 007, 1.10, ~]\nb:", "f") == {
        "a": ["no", "007", "1.10", "~"],
        "b": "",
    }
    assert read_yaml("# nothing", "f") is None


def test_anchors_and_merge_keys_mean_what_they_mean_to_pyyaml():
    assert read_yaml(MERGED, "f") == yaml.safe_load(MERGED)


def nested(template):
    rows = (f"k{n + 1}: &k{n + 1} " + template.replace("@", f"*k{n}") for n in range(40))
    return "k0: &k0 {a: b}\n" + "\n".join(rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb:\n  c: 1\n  'c': 2", "line 4: the key 'c' is repeated"),
        (nested("[@, @]"), "aliases expand too far"),
        (nested("{<<: [@, @]}"), "aliases expand too far"),
        (f"a: &a {'x' * 5000}\nb: [{'*a,' * 500}]", "aliases expand too far"),
        ("a: &a [*a]", "an alias holds itself"),
        ("? [a]\n: b", "a key must be text"),
        ("<<: a", "merges mappings"),
        ("a: [b", "is not YAML.* at line 1"),
        (b"a: \xff", "is not YAML"),
    ],
    ids=range(9),
)
def test_what_could_be_misread_or_never_end_is_refused(text, message):
    with pytest.raises(CalfnetError, match=f"^barn.yaml .*{message}"):
        read_yaml(text, "barn.yaml")


def test_damaged_text_gives_values_or_a_message():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        letters = list(MERGED)
        letters[rng.integers(len(letters))] = rng.choice(list("*&<[]{}:,?!\n\t\0'-"))
        try:
            assert isinstance(read_yaml("".join(letters), "f"), dict | list | str)
        except CalfnetError:
            refused += 1
    assert 50 < refused < 200
