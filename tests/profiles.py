"""A latency profile of fixed numbers, so that no test depends on this machine's speed."""

import pytest

# Nanoseconds, of the order that one core takes in ONNX Runtime.
RATES = {
    "frames": 20_000,
    "pixels": 1,
    "layers": 4_000,
    "first_products": 0.06,
    "window_products": 0.02,
    "point_products": 0.02,
    "depthwise_products": 0.2,
    "read": 0.1,
    "written": 0.1,
    "unaligned": 1,
    "silu": 0.6,
    "joined": 0.2,
    "upsampled": 0.3,
    "pooled": 3,
    "elementwise": 0.3,
    "decoded": 1,
}


@pytest.fixture(scope="session")
def profile():
    from calfnet.pruning.profile import Profile
    from calfnet.pruning.workload import WORK

    rates = tuple(RATES.get(kind, 0) for kind in WORK)
    return Profile(
        runtime="onnx", precision="fp32", threads=1, device="a test CPU", alignment=8, rates=rates
    )


@pytest.fixture(scope="session")
def profile_file(profile, tmp_path_factory):
    from calfnet.deploy.profiling import save_profile

    path = tmp_path_factory.mktemp("profile") / "profile.json"
    save_profile(profile, path)
    return path
