"""A sweep as an Optuna study: its objective, and the database that Optuna's own tools open."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState, create_trial

from calfnet.environment import home
from calfnet.sweep.recipe import Goal, Range
from calfnet.sweep.records import Sweep
from calfnet.sweep.selection import shortfall
from calfnet.sweep.space import Space

FEWEST_TO_RANK = 4
COPY = "-copy"
STATES = {"finished": TrialState.COMPLETE, "stopped": TrialState.PRUNED, "failed": TrialState.FAIL}


def cost_name(goal: Goal) -> str:
    """The metric that the search minimises."""
    return "predicted_ms" if goal.objective == "latency" else "gflops"


def objective(metrics: Mapping[str, float], sweep: Sweep) -> float:
    """A qualifier's cost. It counts once more for each point by which a model misses a margin."""
    cost = metrics.get(cost_name(sweep.goal)) or metrics["gflops"]
    return cost * (1 + 100 * shortfall(metrics, sweep))


def new_database(sweep: Sweep, suffix: str = "") -> optuna.storages.RDBStorage:
    """An empty SQLite file on this machine. What lasts is the sweep's record in the store."""
    (path := _path(sweep.key, suffix)).parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.storages.RDBStorage(f"sqlite:///{path}")


def study_address(sweep: Sweep) -> str:
    """A copy of its study as it stands, which leaves a running sweep's own file alone."""
    open_study(sweep, new_database(sweep, COPY))
    return f"sqlite:///{_path(sweep.key, COPY)}"


def open_study(sweep: Sweep, storage: optuna.storages.BaseStorage) -> optuna.Study:
    """A study of the sweep's trials that have ended."""
    study = optuna.create_study(storage=storage, study_name=sweep.name, direction="minimize")
    ended = [trial for trial in sweep.pruned if trial.state in STATES]
    space = Space(
        {k: [Range(**o) if isinstance(o, dict) else o for o in v] for k, v in sweep.space.items()}
        or {key: sorted({t.settings[key] for t in ended}) for key in ("sp", "sr", "method", "drop")}
    )
    for trial in ended:
        params = space.params(trial.settings)
        told = create_trial(
            state=STATES[trial.state],
            value=objective(trial.metrics, sweep) if trial.weights else None,
            params=params,
            distributions={name: space.distributions[name] for name in params},
            user_attrs={"name": trial.name},
        )
        study.add_trial(told)
    return study


def delete_databases(sweep_key: str) -> None:
    for suffix in ("", COPY):
        _path(sweep_key, suffix).unlink(missing_ok=True)


def _path(sweep_key: str, suffix: str) -> Path:
    return home() / "cache" / "studies" / f"{sweep_key[:16]}{suffix}.db"


def importances(sweep: Sweep) -> dict[str, float]:
    """Each setting's share in the objective's variation among the finished trials."""
    trials = [trial for trial in sweep.pruned if trial.weights]
    values = {key: sorted({t.settings[key] for t in trials}) for key in sweep.space}
    varied = {key: each for key, each in values.items() if len(each) > 1}
    if len(trials) < FEWEST_TO_RANK or not varied:
        return {}
    # Ranks, so that neither a log scale nor one far miss outweighs the rest.
    space: dict[str, Any] = {
        key: optuna.distributions.IntDistribution(0, len(v) - 1) for key, v in varied.items()
    }
    study = optuna.create_study()
    for rank, trial in enumerate(sorted(trials, key=lambda t: objective(t.metrics, sweep))):
        params = {key: each.index(trial.settings[key]) for key, each in varied.items()}
        study.add_trial(create_trial(value=rank, params=params, distributions=space))
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=16, seed=0)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)
