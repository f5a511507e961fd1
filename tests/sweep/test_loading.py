import random
from dataclasses import asdict

import pytest
import yaml

from calfnet.errors import CalfnetError
from calfnet.sweep.loading import choose_recipe, load_recipe
from calfnet.sweep.recipe import Range


def test_the_paper_recipe_has_the_paper_s_grid_and_none_of_our_additions():
    recipe = load_recipe("paper")
    search = recipe.search
    assert [recipe.dense.epochs, recipe.sparse.epochs, recipe.finetune.epochs] == [300, 500, 250]
    assert (recipe.imgsz, search.sp, len(search.sr)) == (640, (2.5, 3.0), 6)
    assert search.trials == len(search.sp) * len(search.sr) * len(search.method)
    cuts = [search.cut(3, method) for method in search.method]
    assert all((cut.scope == "global") == (cut.method in ("lamp", "slim")) for cut in cuts)
    assert {(cut.refit, cut.round) for cut in cuts} == {(False, 1)}
    assert not (search.early_stopping or recipe.sparse.rescale_penalty or recipe.dense.balance)


def test_no_sparsity_is_a_candidate_by_default():
    search = load_recipe("default").search
    assert 0 in search.sr
    assert all(isinstance(options[-1], Range) for options in (search.sp, search.sr))


def test_any_training_setting_takes_a_range_or_a_list():
    given = ["search.sp=2..20", "search.sr=0, 1e-4..0.01", "finetune.learning_rate=0.003..0.03"]
    given += [
        "sparse.epochs=5..50",
        "dense.optimizer=sgd,muon",
        "finetune.augmentation.scale=[0, 0.5]",
    ]
    recipe = load_recipe("default", given)
    assert (recipe.search.sp, recipe.search.sr) == ((Range(2, 20),), (0, Range(1e-4, 0.01)))
    assert recipe.search.settings == {
        "dense.optimizer": ("sgd", "muon"),
        "sparse.epochs": (Range(5, 50),),
        "finetune.learning_rate": (Range(0.003, 0.03),),
        "finetune.augmentation.scale": (0, 0.5),
    }
    chosen = recipe.training("finetune", {"finetune.augmentation.scale": 0.0, "sparse.epochs": 7})
    assert (chosen.augmentation.scale, chosen.epochs) == (0, 30)


def test_a_profile_sets_the_runtime_and_refuses_another(profile_file):
    goal = load_recipe("default", [f"best.profile={profile_file}"]).best
    assert (goal.runtime, goal.precision, goal.threads) == ("onnx", "fp32", 1)
    with pytest.raises(CalfnetError, match="profile's precision is fp32"):
        load_recipe("default", [f"best.profile={profile_file}", "best.precision=int8"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dense: {epochs: 5}\nimgsz: 96\ndense: {batch: 4}", "line 3: the key 'dense' is repeated"),
        ("search: {sr: [0,001]}", "one number with a comma"),
        ("finetune:\n  learning_rate: 0,01", "one number with a comma"),
        ("finetune:", "finetune is ''"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(CalfnetError, match=message):
        load_recipe(str(tmp_path / "mine.yaml"))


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
        ("search.sr=0,001", "one number with a comma"),
        ("search.sr=0,0001..0,01", "one number with a comma"),
        ("dense.epochs=1,000", "one number with a comma"),
        ("search.sp=20..2", "must rise"),
        ("search.sp=0.5..2", "sp is 0.5"),
        ("finetune.momentum=0.5..2", "momentum is 2"),
        ("finetune.optimizer=sgd..muon", "finetune.optimizer is 'sgd..muon'"),
        ("imgsz", "key=value"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(CalfnetError, match=message):
        load_recipe("demo", [assignment])


def test_a_recipe_written_out_reads_back_the_same(tmp_path):
    recipe = load_recipe(
        "paper", ["name=no", "resources.gpus=0.25", "search.sp=2..3", "dense.batch=4..8"]
    )
    (tmp_path / "out.yaml").write_text(yaml.safe_dump(asdict(recipe)))
    assert load_recipe(str(tmp_path / "out.yaml")) == recipe


def test_any_assignment_gives_settings_or_a_message():
    rng = random.Random(0)
    settings = asdict(load_recipe("demo"))
    keys = [
        f"{part}.{key}"
        for part in settings
        if isinstance(settings[part], dict)
        for key in settings[part]
    ]
    keys += [*settings, "dense", "search", "", "dense.epochs.x"]
    values = ["", "0", "-1", "3", "0.5", "1e400", "nan", "x", "[", "[1,[2]]", "{a: 1}", "no", "牛"]
    values += ["1..2", "0.1..0.2", "..", "1..", "1...2", "1,2", "{low: 1}", "[{}]", "[]"]
    refused = 0
    for _ in range(300):
        try:
            load_recipe("demo", [f"{rng.choice(keys)}={rng.choice(values)}"])
        except CalfnetError:
            refused += 1
    assert 100 < refused < 300
