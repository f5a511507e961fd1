import pytest

from calfnet.errors import CalfnetError
from calfnet.services.resources import Share, survey, trials_a_gpu


def nodes(*resources):
    return [{"Alive": True, "Resources": each} for each in resources]


def test_trials_split_the_cores_of_a_machine_without_gpus():
    cluster = survey(nodes({"CPU": 2}), None, None)
    assert (cluster.share(1), cluster.share(6)) == (Share(2, 0), Share(1, 0))
    assert cluster.slots(Share(1, 0)) == 2


def test_trials_spread_over_gpus_before_they_share_one():
    cluster = survey(nodes({"CPU": 4}, {"CPU": 16, "GPU": 2}, {"CPU": 16, "GPU": 2}), None, None)
    assert cluster.share(40) == Share(8, 1)
    packing = type(cluster)(nodes=cluster.nodes, trials_a_gpu=3)
    assert (packing.share(4), packing.share(40)) == (Share(8, 1), Share(2, 0.333))
    assert packing.slots(packing.share(40)) == 12
    assert [trials_a_gpu(gib * 2**30, 24 * 2**30) for gib in (0.1, 4, 30)] == [8, 3, 1]


@pytest.mark.parametrize(
    ("asked", "message"),
    [((1, None), "has no GPU"), ((None, 3), "no node has more than 2")],
)
def test_a_request_that_would_wait_for_ever_is_refused(asked, message):
    with pytest.raises(CalfnetError, match=message):
        survey(nodes({"CPU": 2}), *asked)
