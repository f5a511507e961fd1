"""A team's parts add up to what one process trains on. tests/sweep runs teams on Ray Train."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from calfnet.data.decoded import Frames
from calfnet.training.settings import Augmentation, Training
from calfnet.training.team import ALONE, Team
from calfnet.training.trainer import Trainer


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("mosaic", [True, False])
def test_a_team_sees_the_very_batches_of_one_process(narrow, pen, size, mosaic):
    frames = Frames(pen.split("train")[:20], 64)
    settings = Training(batch=8, augmentation=Augmentation(mosaic=mosaic, degrees=10))

    def batches(team):
        trainer = Trainer(
            replace(narrow, imgsz=64), frames, settings, torch.device("cpu"), team=team
        )
        return list(trainer._batches(epoch=3))

    members = [batches(Team(rank, size)) for rank in range(size)]
    for (images, targets), *parts in zip(batches(ALONE), *members, strict=True):
        torch.testing.assert_close(torch.cat([part for part, _ in parts]), images)
        for rank, (_, rows) in enumerate(parts):
            rows[:, 0] += rank * 8 // size
        np.testing.assert_array_equal(np.concatenate([rows for _, rows in parts]), targets)
