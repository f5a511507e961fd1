"""calfnet's models within a budget of GFLOPs, and their controls."""

import math
import time
from dataclasses import replace
from functools import partial

from torch import nn

from benchmarks.pruning.bench import Bench
from calfnet.data.decoded import Frames
from calfnet.hardware import best_device
from calfnet.models.detector import Detector, size_of
from calfnet.progress import say
from calfnet.pruning.settings import Cut
from calfnet.training.loop import train
from calfnet.training.settings import ADAPTING, FINE_TUNING_EPOCHS, Training
from calfnet.training.trainer import Trainer


def small_models(bench: Bench, gflops: float) -> dict[str, Detector]:
    """With and without P2; the latter with a random cut; and that cut's shape from scratch."""

    def adapt() -> Detector:
        return train(bench.pruner(dense).shallower("P2"), bench.dataset, ADAPTING)

    def tuned(parent: Detector, cut: Cut) -> Detector:
        return bench.tuned(bench.pruner(parent).prune(cut), FINE_TUNING_EPOCHS)

    dense, name, width = bench.dense(), f"gflops{gflops:g}", 16
    whole = bench.made(name, partial(tuned, dense, Cut(sp=size_of(dense)["gflops"] / gflops)))
    adapted = bench.made("no-P2", adapt)
    parent = adapted.detector
    cut = Cut(sp=size_of(parent)["gflops"] / gflops, round=width, min_width=width)
    ours = bench.made(f"{name}-no-P2", partial(tuned, parent, cut))
    # Per layer, since random scores would starve some layers.
    chance = replace(cut, method="random", scope="layer")
    random = bench.made(f"{name}-random", partial(tuned, parent, chance))
    seconds = adapted.cpu_seconds + ours.cpu_seconds
    scratch = bench.made(f"{name}-scratch", partial(from_scratch, bench, random.detector, seconds))
    made = {"calfnet, P2 kept": whole, "calfnet": ours, "random": random, "scratch": scratch}
    return {label: each.detector for label, each in made.items()}


def from_scratch(bench: Bench, shape: Detector, cpu_seconds: float) -> Detector:
    """That shape from random weights. A third of its time goes to the others' fine-tuning."""
    narrow = shape.copy()
    for layer in narrow.network.modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d) and layer.weight.requires_grad:
            layer.reset_parameters()
    narrow.network.model[-1].bias_init()
    frames = Frames(bench.dataset.split("train"), narrow.imgsz)
    trainer = Trainer(narrow, frames, Training(), best_device())
    for epoch in range(2):
        began = time.process_time()
        trainer.run_epoch(epoch)
    epochs = math.ceil(cpu_seconds / (time.process_time() - began))
    say(f"From scratch, the same time is {epochs} epochs")
    trained = train(narrow, bench.dataset, Training(epochs=epochs - epochs // 3))
    return bench.tuned(trained, epochs // 3)
