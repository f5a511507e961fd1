import itertools
import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.utils.flop_counter import FlopCounterMode

from calfnet.cli import main
from calfnet.deploy import profiling
from calfnet.deploy.probes import probes
from calfnet.deploy.profiling import fitted, load_profile, local_profile
from calfnet.errors import CalfnetError
from calfnet.models.detector import new_detector
from calfnet.models.outputs import RawOutputs
from calfnet.pruning.profile import Profile
from calfnet.pruning.workload import workload_of


@pytest.fixture
def two_probes(monkeypatch):
    for name, value in {"FEWEST_PROBES": 2, "QUICK_SECONDS": 0, "THOROUGH_SECONDS": 0}.items():
        monkeypatch.setattr(profiling, name, value)


def test_a_workload_counts_the_flops_that_pytorch_counts():
    network = new_detector("yolov8n-p2", "ab").network
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        RawOutputs(network)(torch.zeros(1, 3, 96, 160))
    workload = workload_of(network)
    assert workload.flops(workload.channels, (96, 160)).sum() == counter.get_total_flops()


def test_a_fit_to_a_known_device_predicts_networks_that_it_has_not_seen(profile):
    device = replace(profile, alignment=16)
    timings = [
        (workload_of(detector.network), shape, device.predict(detector, shape))
        for detector, shape in itertools.islice(probes(), profiling.FEWEST_PROBES)
    ]
    alignment, rates = fitted(timings)
    assert alignment == 16
    for name in ("yolov8n", "yolov5n"):
        unseen = new_detector(name, "ab"), (192, 320)
        found = replace(device, rates=rates).predict(*unseen)
        assert found == pytest.approx(device.predict(*unseen), rel=0.1)


@pytest.mark.parametrize(("runtime", "precision"), [("onnx", "int8"), ("torch", "fp32")])
def test_this_machine_is_measured_once(runtime, precision, two_probes, narrow, monkeypatch):
    threads = torch.get_num_threads()
    profile = local_profile(runtime, precision, threads + 1)
    assert torch.get_num_threads() == threads
    assert (profile.runtime, profile.precision, profile.threads) == (
        runtime,
        precision,
        threads + 1,
    )
    assert 0 < profile.predict(narrow, (96, 160)) < profile.predict(narrow, (192, 320))
    monkeypatch.delattr(profiling, "measure_profile")
    assert local_profile(runtime, precision, threads + 1) == profile


def test_bench_saves_a_profile(two_probes, tmp_path):
    options = ["--runtime", "openvino", "--threads", "1", "--save-profile", str(tmp_path / "farm")]
    assert CliRunner().invoke(main, ["bench", *options], catch_exceptions=False).exit_code == 0
    assert load_profile(tmp_path / "farm").runtime == "openvino"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_survives_an_editor_and_json(profile, profile_file, tmp_path, encoding):
    (tmp_path / "copy").write_text(profile_file.read_text(), encoding, newline="\r\n")
    assert {
        load_profile(tmp_path / "copy"),
        Profile(**json.loads(json.dumps(asdict(profile)))),
    } == {profile}


def test_a_damaged_profile_is_refused_by_name(profile_file, tmp_path):
    text, path, rng = profile_file.read_text(), tmp_path / "damaged", np.random.default_rng(0)
    content = json.loads(text)
    wrong = [None, -1, [], {}, True, float("nan")]
    changes = [{name: value} for name in content for value in wrong]
    changes += [{"rates": content["rates"] | {"layers": value}} for value in [*wrong, 10**400]]
    texts = [json.dumps(content | change) for change in changes]
    texts += [text[:end] for end in rng.integers(len(text) - 2, size=20)] + ["[" * 10**6, "7"]
    for damaged in texts:
        path.write_text(damaged)
        with pytest.raises(CalfnetError, match=r"damaged.*--save-profile"):
            load_profile(path)
    path.write_text(json.dumps(content | {"format_version": 99}))
    with pytest.raises(CalfnetError, match="Upgrade calfnet"):
        load_profile(path)
    with pytest.raises(CalfnetError, match="No such file"):
        load_profile(tmp_path / "missing")
