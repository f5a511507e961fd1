import zipfile

import pytest

from calfnet.data import archives
from calfnet.errors import CalfnetError


def zipped(folder, members):
    with zipfile.ZipFile(folder / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return folder / "export.zip"


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "{}/out.txt"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, calfnet_home, name):
    with pytest.raises(CalfnetError, match="points outside"):
        archives.unpack(zipped(tmp_path, {"a.txt": "", name.format(tmp_path): "x"}))
    assert not [*calfnet_home.rglob("*.txt"), *tmp_path.rglob("*.txt")]


def test_an_archive_that_expands_too_far_is_refused_unopened(tmp_path, calfnet_home, monkeypatch):
    monkeypatch.setattr(archives, "SMALL_BYTES", 1000)
    with pytest.raises(CalfnetError, match="over the limit of 100 times"):
        archives.unpack(zipped(tmp_path, {"zeros.txt": bytes(10**6)}))
    assert not list(calfnet_home.rglob("*.txt"))


def test_windows_separators_make_folders_and_a_second_use_unpacks_nothing(tmp_path):
    archive = zipped(tmp_path, {"labels\\": "", "labels\\犊牛.txt": "0"})
    file = archives.unpack(archive) / "labels" / "犊牛.txt"
    written = file.stat().st_mtime_ns
    assert (archives.unpack(archive) / "labels" / "犊牛.txt").stat().st_mtime_ns == written


def test_a_cut_off_archive_is_named(tmp_path):
    archive = zipped(tmp_path, {"a.txt": "0"})
    archive.write_bytes(archive.read_bytes()[:40])
    with pytest.raises(CalfnetError, match=r"export\.zip cannot be unpacked"):
        archives.unpack(archive)
