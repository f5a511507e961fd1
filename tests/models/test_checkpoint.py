import copy
import zipfile

import cv2
import pytest
import torch
from torch import nn
from ultralytics.nn.modules import Conv
from ultralytics.nn.tasks import DetectionModel, torch_safe_load

from calfnet.errors import CalfnetError
from calfnet.models.architectures import blueprint_of, build_network
from calfnet.models.detector import new_detector
from calfnet.models.pretrained import transfer
from calfnet.models.weights import load_detector, save_detector
from tests.models.checkpoints import ultralytics_checkpoint
from tests.networks import IMAGES, enlivened

SQUARES = IMAGES[..., 32:]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "best.pt"


@torch.no_grad()
def opened_like(source, path, images=SQUARES, theirs=SQUARES):
    """The checkpoint, once it has been through calfnet's own file and still computes the same."""
    save_detector(load_detector(path), path.with_name("own"))
    loaded = load_detector(path.with_name("own"))
    source.end2end = False
    found, expected = loaded.network(images)[0], source(theirs)[0]
    torch.testing.assert_close(found[:, :4], expected[:, :4], atol=1e-2, rtol=0)
    torch.testing.assert_close(found[:, 4:], expected[:, 4:], atol=0, rtol=1e-3)
    return loaded


def rewrite_pickle(path, *pairs):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            for old, new in pairs if name.endswith("data.pkl") else ():
                assert old in content
                content = content.replace(old, new)
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "name",
    [
        *("yolov3-tiny", "yolov5n", "yolov6n", "yolov8n", "yolov8n-ghost", "yolov8n-p6"),
        *("yolov9t", "yolov10n", "yolo11n", "yolo12n", "yolo26n"),
    ],
)
def test_a_stock_model_computes_the_same(path, name):
    loaded = opened_like(ultralytics_checkpoint(path, name), path)
    assert (loaded.architecture, loaded.classes, loaded.imgsz) == (name, ("cow", "calf"), 128)
    assert not loaded.record.complete


def no_activation_in_sppf(network):
    network.model[9].cv1.act = nn.Identity()


def leaky_throughout(network):
    for unit in (unit for unit in list(network.modules()) if isinstance(unit, Conv)):
        unit.act = nn.LeakyReLU(0.2)


def another_kernel(network):
    network.model[2].m[0].cv1.conv = nn.Conv2d(16, 16, 1, bias=False)


def a_bias_and_another_eps(network):
    network.model[1].conv.bias, network.model[1].bn.eps = nn.Parameter(torch.ones(32)), 1e-5
    enlivened(network)


def the_head_of_yolo11(network):
    towers = DetectionModel("yolo11n.yaml", nc=2, verbose=False).model[-1].cv3
    network.model[-1].cv3 = towers
    enlivened(network)


@pytest.mark.parametrize(
    "edit",
    [
        no_activation_in_sppf,
        leaky_throughout,
        another_kernel,
        a_bias_and_another_eps,
        the_head_of_yolo11,
    ],
)
def test_the_file_holds_where_its_yaml_builds_something_else(path, edit):
    loaded = opened_like(ultralytics_checkpoint(path, edit=edit), path)
    assert transfer(loaded, new_detector("yolov8n", loaded.classes))[1] > 0.85


def test_the_names_that_early_releases_and_dill_wrote_are_read(path):
    def with_settings(network):
        network.args = range(3)

    source = ultralytics_checkpoint(path, edit=with_settings)
    rewrite_pickle(
        path,
        (b"ultralytics.nn.modules.conv\n", b"ultralytics.nn.modules\n"),
        (b"c__builtin__\nxrange\n", b"comegaconf.dictconfig\nDictConfig\n"),
        (b"c__builtin__\nset\n", b"cdill._dill\n_load_type\nX\x03\0\0\0set\x85R"),
    )
    opened_like(source, path)


def test_it_opens_after_ultralytics_own_loader_has_run(path):
    source = ultralytics_checkpoint(path)
    torch_safe_load(path, safe_only=True)
    allowed = set(torch.serialization.get_safe_globals())
    opened_like(source, path)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_model_of_one_channel_sees_the_grey_that_it_was_trained_on(path):
    def grey(network):
        first = network.model[0].conv
        first.weight, first.in_channels = nn.Parameter(first.weight.sum(1, keepdim=True)), 1

    pixels = SQUARES.permute(0, 2, 3, 1).contiguous().numpy()
    greys = [torch.from_numpy(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[None] for image in pixels]
    opened_like(ultralytics_checkpoint(path, edit=grey), path, theirs=torch.stack(greys))


@pytest.mark.parametrize("name", ["yolov5n.pt", "Ann's/best.pt", "best.pth", "best"])
def test_exactly_the_named_file_is_opened(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for folder in ("Ann's", "Anns"):
        (tmp_path / folder).mkdir()
    network = ultralytics_checkpoint(name)
    decoy = copy.copy(network)
    decoy.names = {0: "decoy", 1: "other"}
    for other in ("yolov5nu.pt", "Anns/best.pt"):
        torch.save({"model": decoy}, other)
    assert load_detector(name).classes == ("cow", "calf")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda network: network.fuse(verbose=False), "is fused"),
        (lambda network: setattr(network.model[0], "act", nn.Tanh()), r"Tanh as model\.0\.act"),
        (lambda network: setattr(network.model[2].m[0], "add", False), "cannot rebuild"),
        (lambda network: setattr(network.model[0].conv, "in_channels", 4), "4 channels"),
        (lambda network: network.yaml["head"][-1].__setitem__(2, "Pose"), "does not know: Pose"),
    ],
)
def test_a_checkpoint_that_would_change_is_refused(path, edit, message):
    ultralytics_checkpoint(path, edit=edit)
    with pytest.raises(CalfnetError, match=rf"best\.pt.*{message}"):
        load_detector(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"ultralytics.nn.modules.block\nSPPF", b"extras.blocks\nSPPF", r"extras\.blocks\.SPPF"),
        (b"ultralytics.nn.tasks\n", b"models.yolo\n", "original YOLOv5"),
    ],
)
def test_classes_from_elsewhere_are_named(path, old, new, message):
    ultralytics_checkpoint(path)
    rewrite_pickle(path, (old, new))
    with pytest.raises(CalfnetError, match=message):
        load_detector(path)


def test_a_blueprint_with_an_unknown_replacement_is_refused():
    with pytest.raises(CalfnetError, match=r"Conv2d as model\.0\.act"):
        build_network(blueprint_of("yolov8n") | {"replaced": {"model.0.act": "Conv2d"}}, 1)


def test_a_checkpoint_cannot_run_code(path):
    class Trap:
        def __reduce__(self):
            return open, (str(path.with_name("ran")), "w")

    torch.save({"model": Trap()}, path)
    with pytest.raises(CalfnetError, match="no Ultralytics model"):
        load_detector(path)
    assert not path.with_name("ran").exists()
