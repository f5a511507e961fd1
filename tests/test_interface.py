"""The Python interface, as its page shows it."""

import re
import shutil
from pathlib import Path

import pytest

import calfnet

PAGE = (Path(__file__).parents[1] / "docs" / "python.md").read_text()


def test_the_page_names_all_that_the_package_offers():
    assert [name for name in calfnet.__all__ if not re.search(rf"\b{name}\b", PAGE)] == []
    assert all(callable(getattr(calfnet, name)) for name in calfnet.__all__)


@pytest.mark.slow
def test_the_first_example_runs(pen, pen_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("barn").symlink_to(pen_folder)
    shutil.copy(pen.samples[0].path, "frame.jpg")
    code = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    exec(re.sub(r"epochs=\d+", "epochs=1", code).replace("640", "64"), names := {})
    assert names["scores"].images == len(pen.split("test"))
    small = calfnet.load_detector("small.safetensors")
    speedup = calfnet.size_of(names["dense"])["gflops"] / calfnet.size_of(small)["gflops"]
    assert speedup == pytest.approx(4, rel=0.03)


def test_a_refit_without_images_says_so(narrow):
    with pytest.raises(calfnet.CalfnetError, match="need training images"):
        calfnet.Pruner(narrow).prune(calfnet.Cut(sp=1.1))
