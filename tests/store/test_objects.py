import base64
import hashlib
import os
import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from botocore.httpsession import URLLib3Session

from calfnet.errors import CalfnetError
from calfnet.store.interface import MissingObjectError
from calfnet.store.objects import open_store
from tests.relay import Relay


def test_bytes_come_back_under_any_name(store):
    key = "pen 1/kälber+'%20#?.json"
    assert not store.exists(key)
    store.write(key, b"first")
    store.write(key, b"")
    assert (store.exists(key), store.read(key), store.keys()) == (True, b"", [key])
    assert not store.exists("pen 1")


def test_a_file_of_several_parts_comes_back(store, tmp_path):
    content = os.urandom(20 << 20)
    (tmp_path / "in").write_bytes(content)
    store.put("big", tmp_path / "in")
    store.get("big", tmp_path / "new" / "out")
    assert (tmp_path / "new" / "out").read_bytes() == content


def test_a_missing_key_is_named_and_leaves_the_target_alone(store, tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(MissingObjectError, match="a/b"):
        store.get("a/b", tmp_path / "out")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "mine")]


def test_listing_and_deleting_go_past_one_page(store):
    keys = [f"many/{index // 300}/{index:04}" for index in range(1005)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda key: store.write(key, b"x"), [*keys, "many-more", "other/a"]))
    assert store.keys("many/") == keys
    assert store.keys("many/3/100") == keys[1000:]
    assert store.keys("many") == ["many-more", *keys]
    store.delete([*keys, "never/written"])
    assert store.keys() == ["many-more", "other/a"]


def test_readers_never_see_half_a_write(store):
    versions = [bytes([index]) * 300_000 for index in range(4)]
    store.write("key", versions[0])

    def overwrite_and_read(content):
        store.write("key", content)
        return store.read("key"), store.keys()

    with ThreadPoolExecutor(4) as threads:
        seen = list(threads.map(overwrite_and_read, versions * 5))
    assert all(content in versions and keys == ["key"] for content, keys in seen)


@pytest.mark.parametrize("key", ["../outside", "/absolute", "a//b", ""])
def test_a_key_cannot_leave_the_store(store, key):
    with pytest.raises(CalfnetError, match="cannot name an object"):
        store.write(key, b"x")


def test_check_leaves_nothing(store):
    store.check()
    assert store.keys() == []


def test_a_pickled_store_holds_its_address_and_no_key(store):
    store.write("key", b"x")
    pickled = pickle.dumps(store)
    assert os.environ.get("AWS_SECRET_ACCESS_KEY", "none").encode() not in pickled
    assert pickle.loads(pickled).read("key") == b"x"


def test_the_default_is_a_folder_of_this_machine(calfnet_home):
    assert (open_store().uri, open_store().shared) == (str(calfnet_home / "store"), False)


def test_a_file_or_another_scheme_is_no_store(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CalfnetError, match="CALFNET_STORE"):
        open_store(str(tmp_path / "file")).check()
    with pytest.raises(CalfnetError, match="neither a folder nor s3"):
        open_store("gs://bucket")


def test_a_damaged_object_is_caught_by_its_checksum(s3_uri, s3_bucket):
    store, client = open_store(s3_uri), boto3.client("s3")
    store.write("key", b"right")
    where = {"Bucket": s3_bucket, "Key": f"{s3_uri.rpartition('/')[2]}/key"}
    client.put_object(**where, Body=b"wrong", Metadata=client.head_object(**where)["Metadata"])
    with pytest.raises(CalfnetError, match="damaged"):
        store.read("key")


def test_a_deletion_carries_the_md5_that_older_minio_demands(s3_uri, monkeypatch):
    sent, send = [], URLLib3Session.send
    monkeypatch.setattr(URLLib3Session, "send", lambda s, r: sent.append(r) or send(s, r))
    open_store(s3_uri).check()
    deletion = sent[-1]
    assert base64.b64decode(deletion.headers["Content-MD5"]) == hashlib.md5(deletion.body).digest()
    assert b"content-md5" in deletion.headers["Authorization"]


def test_wrong_settings_each_get_a_message(s3_uri, monkeypatch):
    with pytest.raises(CalfnetError, match="NoSuchBucket"):
        open_store("s3://no-such-bucket").exists("key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(CalfnetError, match="SignatureDoesNotMatch"):
        open_store(s3_uri).check()
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(CalfnetError, match="AWS_EC2_METADATA_DISABLED=false"):
        open_store(s3_uri).check()


def test_a_server_that_never_answers_is_reported_in_seconds(s3_uri, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        started = time.monotonic()
        with pytest.raises(CalfnetError, match="timeout"):
            open_store(s3_uri).check()
    assert time.monotonic() - started < 12


def test_a_worker_outlasts_an_outage_and_a_broken_download(s3_uri, seaweed_server, monkeypatch):
    content = os.urandom(4 << 20)
    with Relay(seaweed_server.url) as relay, ThreadPoolExecutor() as threads:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        driver = open_store(s3_uri)
        driver.check()
        worker = pickle.loads(pickle.dumps(driver))
        with relay.cut():
            writing = threads.submit(worker.write, "key", content)
            time.sleep(1)
            assert not writing.done()
        writing.result()
        relay.break_after = 3 << 20
        assert worker.read("key") == content
        assert relay.break_after > len(content)
