import random
from dataclasses import asdict

import pytest
import yaml

from calfnet.errors import CalfnetError
from calfnet.sweep.journal import flat
from calfnet.sweep.loading import choose_recipe, load_recipe


def test_the_paper_recipe_has_the_paper_s_grid_and_none_of_our_additions():
    recipe = load_recipe("paper")
    search = recipe.search
    assert [recipe.dense.epochs, recipe.sparse.epochs, recipe.finetune.epochs] == [300, 500, 250]
    assert (recipe.imgsz, search.sp, len(search.sr)) == (640, (2.5, 3.0), 6)
    assert search.trials == len(search.candidates())
    cuts = [search.cut(candidate) for candidate in search.candidates()]
    assert all((cut.scope == "global") == (cut.method == "slim") for cut in cuts)
    assert {(cut.refit, cut.round) for cut in cuts} == {(False, 1)}
    assert not search.early_stopping


def test_no_sparsity_is_a_candidate_by_default():
    assert 0 in load_recipe("default").search.sr


def test_the_recipe_follows_from_the_options_and_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert choose_recipe(None, None) == "demo"
    (tmp_path / "calfnet.yaml").touch()
    assert choose_recipe(None, None) == "calfnet.yaml"
    assert choose_recipe(None, "barn") == "default"
    assert choose_recipe("paper", "barn") == "paper"


def test_options_lie_over_assignments_over_the_file_over_its_base(tmp_path):
    (tmp_path / "barn").mkdir()
    text = "recipe: paper\r\ndata: barn\r\nname: x\r\nimgsz: 320\r\ndense:\r\n  epochs: 9\r\n"
    (tmp_path / "mine.yaml").write_text(text, "utf-8-sig")
    recipe = load_recipe(str(tmp_path / "mine.yaml"), ["imgsz=96", "name=y"], name="007")
    assert (recipe.name, recipe.imgsz, recipe.data) == ("007", 96, str(tmp_path / "barn"))
    assert (recipe.dense.epochs, recipe.dense.optimizer) == (9, "sgd")


@pytest.mark.parametrize("text", ["0,1e-3", "[0, 0.001]", "0, 0.001"])
def test_lists_are_read_as_people_type_them(text):
    assert load_recipe("demo", [f"search.sr={text}"]).search.sr == (0, 0.001)


def test_pretrained_weights_lower_the_learning_rate_unless_one_is_given():
    assert load_recipe("default", weights="a.pt").dense.learning_rate == 0.01
    given = load_recipe("default", ["dense.learning_rate=0.2"], weights="a.pt")
    assert given.dense.learning_rate == 0.2


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("dense.epoch=3", "no setting dense.epoch; did you mean 'dense.epochs'"),
        ("sp=3", "did you mean 'search.sp'"),
        ("dense.epochs=many", "dense.epochs is 'many'"),
        ("dense.batch=0", "batch is 0, but must be 2 or more"),
        ("search.sp=0.5", "sp is 0.5"),
        ("search.sp=nan", "sp is nan"),
        ("search.sr=-1", "sr is -1"),
        ("search.sp=[]", "each need a value"),
        ("search.method=lump", "search.method is 'lump'.*'lamp'"),
        ("task=a/b", "task is 'a/b'"),
        ("imgsz", "key=value"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(CalfnetError, match=message):
        load_recipe("demo", [assignment])


def test_a_recipe_written_out_reads_back_the_same(tmp_path):
    recipe = load_recipe("paper", ["name=no", "resources.gpus=0.25"])
    (tmp_path / "out.yaml").write_text(yaml.safe_dump(asdict(recipe)))
    assert load_recipe(str(tmp_path / "out.yaml")) == recipe


def test_any_assignment_gives_settings_or_a_message():
    rng = random.Random(0)
    keys = [*flat(asdict(load_recipe("demo"))), "dense", "search", "", "dense.epochs.x"]
    values = ["", "0", "-1", "3", "0.5", "1e400", "nan", "x", "[", "[1,[2]]", "{a: 1}", "no", "牛"]
    refused = 0
    for _ in range(150):
        try:
            load_recipe("demo", [f"{rng.choice(keys)}={rng.choice(values)}"])
        except CalfnetError:
            refused += 1
    assert 50 < refused < 150
