from pathlib import Path

import click
import numpy as np
import pytest
import safetensors.numpy

from calfnet.cli.destination import check_output
from calfnet.errors import CalfnetError
from tests.data.exports import save

WEIGHTS = safetensors.numpy.save({"w": np.zeros(3)}, {"calfnet": '{"format_version": 1}'})
PAGE = (Path(__file__).parents[2] / "calfnet/evaluation/pages/page.html").read_text()


def write(command, out, *inputs, files=("",)):
    with click.Context(click.Command(command)):
        check_output(out, *inputs)
        for name in files:
            save(out / name, b"result")


def test_an_input_is_never_replaced_however_it_is_spelt(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(model := tmp_path / "models" / "dense", WEIGHTS)
    (tmp_path / "link").symlink_to(model)
    for out, name in [(model, "~/models/dense"), (tmp_path / "link", model), (model.parent, model)]:
        with pytest.raises(CalfnetError, match="a file that this command reads"):
            write("prune", out, None, "s3://barn/" + "x" * 300, name)
    assert model.read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("command", "content"),
    [
        ("train", b"PK\3\4 a dataset"),
        ("train", safetensors.numpy.save({"calfnet": np.zeros(3)}, {"format": "pt"})),
        ("eval", WEIGHTS),
        ("report", "<!doctype html><title>Notes on calfnet</title>"),
        ("compare", "model,notes\n"),
        ("export", b"another tool's ONNX"),
        ("explain", np.zeros((20, 30, 3), np.uint8)),
        ("check", np.zeros((20, 30, 3), np.uint8)),
    ],
    ids=range(8),
)
def test_a_file_that_the_command_did_not_write_is_kept(tmp_path, command, content):
    save(image := tmp_path / "frame.png", np.ones((20, 30, 3), np.uint8))
    save(out := tmp_path / "mine.png", content)
    with pytest.raises(CalfnetError, match="not this command's earlier output"):
        write(command, out, image)


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("prune", {"out": WEIGHTS}),
        ("eval", {"out": PAGE}),
        ("compare", {"out": "| model | seeds | mAP50 |"}),
        ("compare", {"out": "\ufeffmodel,seeds,map50"}),
        ("export", {"out": bytes(3 << 20) + b"calfnet_format"}),
        ("export", {"out.engine": b"\1", "out.engine.yaml": "calfnet_format: 1"}),
        ("export", {"out/model.bin": b"\1", "out/metadata.yaml": "calfnet_format: 1"}),
        ("explain", {"out.png": np.zeros((20, 60, 3), np.uint8)}),
        ("check", {"out.jpg": np.zeros((274, 768, 3), np.uint8)}),
        ("bench", {"out": b""}),
    ],
    ids=range(10),
)
def test_earlier_output_without_a_record_is_known_by_its_content(tmp_path, command, files):
    save(image := tmp_path / "frame.png", np.ones((20, 30, 3), np.uint8))
    for name, content in files.items():
        save(tmp_path / name, content)
    first = next(iter(files))
    write(command, tmp_path / first.split("/")[0], image, files=Path(first).parts[1:] or [""])
    assert (tmp_path / first).read_bytes() == b"result"


def test_any_output_can_be_written_again_until_the_user_changes_it(tmp_path):
    out, files = tmp_path / "boxes", ["a.txt", "pen/b.txt"]
    for _ in range(2):
        write("predict", out, tmp_path, files=files)
    save(out / "pen/b.txt", "corrected")
    with pytest.raises(CalfnetError, match=r"b\.txt is not this command's"):
        write("predict", out, tmp_path, files=files)
    assert (out / "pen/b.txt").read_text() == "corrected"
