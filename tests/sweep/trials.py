"""Sweeps whose trials have known scores."""

from calfnet.sweep.recipe import Goal
from calfnet.sweep.records import Sweep, Trial

DENSE = {
    "val_map50": 0.9,
    "val_map50_95": 0.6,
    "val_map50/class/lying": 0.8,
    "val_map50/lighting/night": 0.9,
    "val_images/lighting/night": 60,
    "val_map50/occlusion/heavy": 0.9,
    "val_images/occlusion/heavy": 5,
    "gflops": 12,
    "latency_ms": 14,
}


def trial(sp, changes=(), state="finished", curve=()):
    cost = 2 + 12 / sp
    metrics = {**DENSE, "gflops": 12 / sp, "latency_ms": cost, "predicted_ms": cost, "finalist": 1}
    return Trial(
        name=f"sp{sp}",
        kind="pruned",
        settings={"sp": sp},
        state=state,
        weights="weights" * (state == "finished"),
        metrics=metrics | dict(changes),
        curve=list(curve),
    )


def sweep_of(*trials, **goal):
    dense = Trial(name="dense", kind="dense", weights="dense", metrics=DENSE | {"finalist": 1})
    return Sweep(
        key="", name="", dataset="", synthetic=True, goal=Goal(**goal), trials=[dense, *trials]
    )
