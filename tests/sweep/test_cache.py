from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest

from calfnet.errors import CalfnetError
from calfnet.models.weights import load_detector, weights_file
from calfnet.store.checkpoints import stored_checkpoints
from calfnet.store.objects import open_store
from calfnet.sweep.cache import StageCache
from calfnet.sweep.records import Output, read_sweep
from tests.networks import same_weights
from tests.relay import Relay


def test_an_output_is_found_again_while_its_weights_exist(store, narrow):
    cache = StageCache(store)
    output = Output(
        weights=cache.add_weights(weights_file(narrow)),
        metrics={"gflops": 1.5},
        history=[],
        scales=[2],
    )
    stored_checkpoints(cache.store, "key").save(b"state")
    cache.finish("key", output)
    assert cache.output("key") == output
    assert same_weights(load_detector(cache.weights(output.weights)), narrow)
    assert stored_checkpoints(cache.store, "key").load() is None
    store.delete(store.keys("weights/"))
    assert cache.output("key") is None


def test_damage_is_caught_by_checksums(store, narrow):
    cache = StageCache(store)
    digest = cache.add_weights(weights_file(narrow))
    stored_checkpoints(cache.store, "key").save(b"state")
    assert stored_checkpoints(cache.store, "key").load() == b"state"
    for key in store.keys(""):
        store.write(key, store.read(key)[:-1] + b"\x01")
    assert stored_checkpoints(cache.store, "key").load() is None
    with pytest.raises(CalfnetError, match="is damaged"):
        load_detector(cache.weights(digest))


def test_state_of_a_newer_format_is_refused(store):
    store.write("sweeps/a.json", b'{"format_version": 3}')
    with pytest.raises(CalfnetError, match="Upgrade calfnet"):
        read_sweep(store, "a")


def finished(cache, detector, key, **metrics):
    output = Output(
        weights=cache.add_weights(weights_file(detector)), metrics=metrics, history=[], scales=[]
    )
    cache.finish(key, output)
    return output


def test_the_first_of_two_outputs_for_a_stage_stays(store, narrow):
    cache = StageCache(store)
    first = finished(cache, narrow, "key", map50=0.5)
    finished(cache, replace(narrow, imgsz=128), "key", map50=0.6)
    assert cache.output("key") == first


@pytest.mark.parametrize("folder", ["stages/", "weights/"])
def test_a_damaged_output_counts_as_absent_and_is_replaced(store, narrow, folder):
    cache = StageCache(store)
    output = finished(cache, narrow, "key", map50=0.5)
    (key,) = store.keys(folder)
    store.write(key, store.read(key).replace(b"0.5", b"0.9").replace(b"F32", b"I32"))
    assert cache.output("key") is None
    finished(cache, narrow, "key", map50=0.5)
    assert cache.output("key") == output


def test_a_damaged_file_in_the_cache_is_fetched_again(store, narrow):
    cache = StageCache(store)
    cache.weights(digest := cache.add_weights(weights_file(narrow))).write_bytes(b"rot")
    assert same_weights(load_detector(cache.weights(digest)), narrow)


def test_only_checkpoints_are_removed_once_old_or_superseded(store, narrow, monkeypatch):
    cache = StageCache(store)
    finished(cache, narrow, "ended")
    lasting = store.keys()
    for key in ("ended", "running"):
        stored_checkpoints(cache.store, key).save(b"state")
    cache.drop_old_checkpoints()
    assert set(store.keys()) == {*lasting, "stages/running/checkpoint"}
    monkeypatch.setattr("calfnet.sweep.cache.CHECKPOINT_DAYS", -1)
    cache.drop_old_checkpoints()
    assert store.keys() == lasting


def test_an_outage_holds_up_no_training_and_loses_no_output(
    s3_uri, seaweed_server, narrow, monkeypatch
):
    monkeypatch.setattr("calfnet.store.checkpoints.UPLOAD_SECONDS", 0)
    # With no time allowed for a store's faults, only the wait for an absent one saves it.
    monkeypatch.setattr("calfnet.store.s3.FAULT_SECONDS", 0)
    with Relay(seaweed_server.url) as relay, ThreadPoolExecutor() as threads:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        cache = StageCache(open_store(s3_uri))
        cache.store.check()
        with relay.cut():
            checkpoints = stored_checkpoints(cache.store, "key")
            checkpoints.save(b"first")
            checkpoints.save(b"second")
            ending = threads.submit(finished, cache, narrow, "key")
            assert not wait([ending], 4).done
        assert ending.result() == cache.output("key")
