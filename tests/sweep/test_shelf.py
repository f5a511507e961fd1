from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest

from calfnet.errors import CalfnetError
from calfnet.store.objects import open_store
from calfnet.sweep.shelf import Output, Shelf
from tests.networks import same_weights
from tests.relay import Relay


def test_an_output_is_found_again_while_its_weights_exist(store, narrow):
    shelf = Shelf(store)
    output = Output(weights=shelf.add(narrow), metrics={"gflops": 1.5}, history=[], scales=[2])
    shelf.checkpoints("key").save(b"state")
    shelf.finish("key", output)
    assert shelf.output("key") == output
    assert same_weights(shelf.detector(output.weights), narrow)
    assert shelf.checkpoints("key").load() is None
    store.delete(store.keys("weights/"))
    assert shelf.output("key") is None


def test_damage_is_caught_by_checksums(store, narrow):
    shelf = Shelf(store)
    digest = shelf.add(narrow)
    shelf.checkpoints("key").save(b"state")
    assert shelf.checkpoints("key").load() == b"state"
    for key in store.keys(""):
        store.write(key, store.read(key)[:-1] + b"\x01")
    assert shelf.checkpoints("key").load() is None
    with pytest.raises(CalfnetError, match="is damaged"):
        shelf.detector(digest)


def test_state_of_a_newer_format_is_refused(store):
    store.write("sweeps/a.json", b'{"format_version": 2}')
    with pytest.raises(CalfnetError, match="Upgrade calfnet"):
        Shelf(store).read("sweeps/a.json")


def finished(shelf, detector, key, **metrics):
    output = Output(weights=shelf.add(detector), metrics=metrics, history=[], scales=[])
    shelf.finish(key, output)
    return output


def test_the_first_of_two_outputs_for_a_stage_stays(store, narrow):
    shelf = Shelf(store)
    first = finished(shelf, narrow, "key", map50=0.5)
    finished(shelf, replace(narrow, imgsz=128), "key", map50=0.6)
    assert shelf.output("key") == first


@pytest.mark.parametrize("folder", ["stages/", "weights/"])
def test_a_damaged_output_counts_as_absent_and_is_replaced(store, narrow, folder):
    shelf = Shelf(store)
    output = finished(shelf, narrow, "key", map50=0.5)
    (key,) = store.keys(folder)
    store.write(key, store.read(key).replace(b"0.5", b"0.9").replace(b"F32", b"I32"))
    assert shelf.output("key") is None
    finished(shelf, narrow, "key", map50=0.5)
    assert shelf.output("key") == output


def test_a_damaged_file_in_the_cache_is_fetched_again(store, narrow):
    shelf = Shelf(store)
    shelf.path(digest := shelf.add(narrow)).write_bytes(b"rot")
    assert same_weights(shelf.detector(digest), narrow)


def test_only_checkpoints_are_removed_once_old_or_superseded(store, narrow, monkeypatch):
    shelf = Shelf(store)
    finished(shelf, narrow, "ended")
    lasting = store.keys()
    for key in ("ended", "running"):
        shelf.checkpoints(key).save(b"state")
    shelf.drop_old_checkpoints()
    assert set(store.keys()) == {*lasting, "stages/running/checkpoint"}
    monkeypatch.setattr("calfnet.sweep.shelf.CHECKPOINT_DAYS", -1)
    shelf.drop_old_checkpoints()
    assert store.keys() == lasting


def test_an_outage_holds_up_no_training_and_loses_no_output(
    s3_uri, seaweed_server, narrow, monkeypatch
):
    monkeypatch.setattr("calfnet.store.checkpoints.UPLOAD_SECONDS", 0)
    # With no time allowed for a store's faults, only the wait for an absent one saves it.
    monkeypatch.setattr("calfnet.store.s3.FAULT_SECONDS", 0)
    with Relay(seaweed_server.url) as relay, ThreadPoolExecutor() as threads:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        shelf = Shelf(open_store(s3_uri))
        shelf.store.check()
        with relay.cut():
            checkpoints = shelf.checkpoints("key")
            checkpoints.save(b"first")
            checkpoints.save(b"second")
            ending = threads.submit(finished, shelf, narrow, "key")
            assert not wait([ending], 4).done
        assert ending.result() == shelf.output("key")
