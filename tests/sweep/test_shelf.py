import pytest

from calfnet.errors import CalfnetError
from calfnet.sweep.shelf import Output, Shelf
from tests.networks import same_weights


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
