import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from calfnet.data.loading import load_dataset
from calfnet.errors import CalfnetError
from calfnet.store.datasets import (
    NameMovedError,
    import_dataset,
    list_datasets,
    move_name,
    resolve_dataset,
    stage_dataset,
)
from calfnet.store.objects import open_store
from tests.data import exports
from tests.data.exports import check, content, stills, truth, ultralytics


@pytest.fixture
def dataset(tmp_path):
    return load_dataset(ultralytics(tmp_path / "barn", stills()))


def calls_of(monkeypatch, store, method):
    """The keys that `method` is called with from now on."""
    keys, original = [], getattr(store, method)
    monkeypatch.setattr(store, method, lambda key, *rest: keys.append(key) or original(key, *rest))
    return keys


def test_a_dataset_comes_back_by_name_without_its_source(store, dataset, tmp_path):
    images = [sample.path.read_bytes() for sample in dataset.samples]
    version = import_dataset(store, replace(dataset, synthetic=True), "barn-1")
    shutil.rmtree(tmp_path / "barn")
    staged = resolve_dataset("barn-1")
    assert staged.version == version == resolve_dataset(version).version
    assert staged.synthetic and content(staged) == content(dataset)
    assert [sample.path.read_bytes() for sample in staged.samples] == images
    with pytest.raises(CalfnetError, match="Did you mean 'barn-1'"):
        resolve_dataset("barn1")


def test_only_what_is_missing_is_uploaded(store, dataset, tmp_path, monkeypatch):
    first = import_dataset(store, dataset, "barn")
    written = calls_of(monkeypatch, store, "write")
    import_dataset(store, load_dataset(tmp_path / "barn"), "barn")
    assert written == []
    second = import_dataset(
        store, load_dataset(ultralytics(tmp_path / "barn", stills(1)[:1] + stills())), "barn"
    )
    kinds = [key.split("/")[1] for key in written if key.startswith("datasets/")]
    assert kinds == ["supplied", "images", "versions", "names"]
    assert [(d["version"], d["earlier"]) for d in list_datasets(store)] == [(second, [first])]


def test_trials_on_one_node_download_each_image_once(store, dataset, monkeypatch):
    version = import_dataset(store, dataset)
    read = calls_of(monkeypatch, store, "read")
    with ThreadPoolExecutor(4) as pool:
        staged, *_ = pool.map(stage_dataset, [store] * 4, [version] * 4)
    assert len([key for key in read if "/supplied/" not in key]) == len(dataset.samples) + 1
    staged.samples[0].path.unlink()
    assert stage_dataset(store, version).samples[0].path.exists()


def test_the_supplied_split_outlives_a_new_split_and_the_store(tmp_path):
    items, store = stills(count=20), open_store()
    barn = exports.voc(tmp_path, items)
    (barn / "ImageSets/Main/val.txt").write_text("photo0x18\nphoto0x0\n")  # One is in train too.
    resplit = check(barn, resplit=True).dataset
    assert content(resplit) != truth(items)
    # The same version may be in the store already, from a source that supplied no split.
    bare = replace(resplit, samples=tuple(replace(s, supplied_split=None) for s in resplit.samples))
    assert not stage_dataset(store, import_dataset(store, bare)).samples[0].supplied_split
    assert import_dataset(store, resplit, "barn") == bare.version
    staged = resolve_dataset("barn")
    for dataset in (resplit, staged, check(staged).dataset):
        supplied = {Path(sample.name).name: sample.supplied_split for sample in dataset.samples}
        assert supplied == {item.name: item.split for item in items}


def test_a_version_stored_without_its_supplied_split_takes_it_from_folder_names(tmp_path):
    items, store = stills(count=20), open_store()
    version = import_dataset(store, check(ultralytics(tmp_path, items), resplit=True).dataset)
    store.delete(store.keys("datasets/supplied/"))
    samples = stage_dataset(store, version).samples
    assert [sample.supplied_split for sample in samples] == [item.split for item in items]


def test_of_imports_that_start_from_one_version_only_one_moves_the_name(store, dataset):
    def moved(count):
        with suppress(NameMovedError):
            move_name(store, "barn", replace(dataset, samples=dataset.samples[:count]), None)
            return count

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(moved, range(1, 5)))
    assert [each["images"] for each in list_datasets(store)] == [winner]
    assert store.keys("locks/") == []


def test_a_lock_that_a_crash_left_behind_expires(dataset):
    store = open_store()
    store.write(key := "locks/datasets/names/barn/crashed", b"claim")
    os.utime(Path(store.uri, key), (0, time.time() - 100))
    assert import_dataset(store, dataset, "barn") == resolve_dataset("barn").version


def test_a_damaged_image_is_never_staged(store, dataset):
    version = import_dataset(store, dataset)
    store.write(store.keys("datasets/images/")[0], b"damaged")
    for _ in range(2):
        with pytest.raises(CalfnetError, match="is damaged"):
            stage_dataset(store, version)


def test_an_image_that_changed_after_the_check_is_not_imported(dataset):
    dataset.samples[0].path.write_bytes(b"edited")
    with pytest.raises(CalfnetError, match="changed after it was checked"):
        import_dataset(open_store(), dataset, "barn")
    assert list_datasets(open_store()) == []


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 3}, "newer calfnet"), ({"classes": ["a"]}, "altered")]
)
def test_a_manifest_that_cannot_be_trusted_is_refused(dataset, change, message):
    store = open_store()
    key = f"datasets/versions/{import_dataset(store, dataset)}.json"
    store.write(key, json.dumps(json.loads(store.read(key)) | change).encode())
    with pytest.raises(CalfnetError, match=message):
        stage_dataset(store, dataset.version)


@pytest.mark.slow
def test_an_export_in_s3_is_read_as_a_prefix_a_yaml_or_a_zip(s3_uri, tmp_path):
    bucket, barn = open_store(s3_uri), ultralytics(tmp_path / "barn", stills())
    shutil.make_archive(barn, "zip", barn)
    for file in tmp_path.rglob("*.*"):
        bucket.put(file.relative_to(tmp_path).as_posix(), file)
    for ending in ("barn/", "barn/data.yaml", "barn.zip"):
        assert content(resolve_dataset(f"{s3_uri}/{ending}")) == truth(stills())
    bucket.delete(["barn/images/train/photo0x0.jpg", "barn/labels/train/photo0x0.txt"])
    assert content(resolve_dataset(f"{s3_uri}/barn")) == truth(stills()[1:])
    with pytest.raises(CalfnetError, match="holds no objects"):
        resolve_dataset(f"{s3_uri}/bran")


def test_a_local_folder_needs_no_store_or_service(tmp_path, monkeypatch):
    monkeypatch.setenv("CALFNET_STORE", "nowhere://")
    code = (
        "import sys; from calfnet.store.datasets import resolve_dataset;"
        "print(len(resolve_dataset(sys.argv[1]).samples),"
        "{'boto3', 'ray', 'mlflow', 'torch'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, ultralytics(tmp_path, stills())])
    assert printed.split() == [b"10", b"set()"]
