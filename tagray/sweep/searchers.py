"""Tune's searchers and ASHA: made from a name or copied for each search, and sent to a head."""

import base64
import io
import pickle
from copy import deepcopy
from typing import Any

import numpy as np

from tagray.errors import TagrayError
from tagray.hashing import digest
from tagray.sweep.spaces import Space, is_domain

_SCORES = {"val_accuracy": "max", "val_macro_f1": "max", "val_loss": "min"}
_SENT = (
    "ray.tune.search.",
    "ray.tune.schedulers.",
    "optuna.samplers.",
    "optuna.search_space.",
    "numpy.random.",
)
_ARRAYS = {"numpy.dtype", "numpy.ndarray", "numpy._core.multiarray._reconstruct"}


def new_searcher(declared: Any, space: Space, score: str, seed: int) -> Any:
    """One that knows nothing of any other seed's validation nodes."""
    from ray import tune
    from ray.tune.search import Searcher

    if declared == "optuna":
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # TPE's default of ten random settings would be half of the default budget.
        at_random = max(2, min(10, space.budget // 3))
        declared = OptunaSearch(
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=at_random)
        )
    if not isinstance(declared, Searcher):
        raise TagrayError(f"searcher cannot be {declared!r}. Give 'optuna' or a Tune Searcher.")
    if getattr(declared, "_storage", None):
        raise TagrayError("A searcher with a storage would share scores between seeds. Give none.")
    searcher = deepcopy(declared)
    axes = {key: space.axes[key] for key in space.varying}
    domains = {k: axis if is_domain(axis) else tune.choice(axis) for k, axis in axes.items()}
    try:
        accepted = searcher.set_search_properties(*_goal(searcher.metric, score), domains)
    except ValueError as error:
        raise TagrayError(f"The searcher cannot search these axes: {error}") from None
    if not accepted:
        raise TagrayError("The searcher has a space of its own. Give that as the study's grid.")
    return searcher


def new_scheduler(declared: Any, score: str, epochs: int) -> Any:
    from ray.tune.schedulers import ASHAScheduler

    if declared == "asha":
        first = max(1, epochs // 20)  # It gets no limit, since epochs may be searched too.
        declared = ASHAScheduler(max_t=10**6, grace_period=first, reduction_factor=3)
    if not isinstance(declared, ASHAScheduler):
        raise TagrayError(f"scheduler cannot be {declared!r}. Give 'asha' or an ASHAScheduler.")
    if declared._time_attr not in ("training_iteration", "epoch"):
        raise TagrayError(f"ASHA counts epochs, and not {declared._time_attr}. Omit time_attr.")
    scheduler = deepcopy(declared)
    goal, scheduler._metric, scheduler._mode = _goal(scheduler._metric, score), None, None
    scheduler.set_search_properties(*goal)
    return scheduler


def _goal(own: str | None, score: str) -> tuple[str, str]:
    if own is not None and str(own) not in _SCORES:
        raise TagrayError(f"A search cannot go by {own}. It sees only {', '.join(_SCORES)}.")
    return own or score, _SCORES[own or score]


def described(value: Any, depth: int = 7) -> Any:
    """An object's class and settings as JSON values, for the key of a search."""
    if isinstance(value, np.random.RandomState):
        return digest(value.get_state())
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str | int | float | None):
        return value
    if depth and isinstance(value, list | tuple):
        return [described(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {str(key): described(item, depth - 1) for key, item in value.items()}
    settings = described(getattr(value, "__dict__", None), depth) if depth else None
    return [type(value).__name__, settings]


def is_tune_object(value: Any) -> bool:
    return any(kind.__module__.startswith("ray.tune.") for kind in type(value).__mro__)


def packed(value: Any) -> str:
    try:
        # Under protocol 5, NumPy names other functions than _ARRAYS.
        unpacked(text := base64.b64encode(pickle.dumps(value, protocol=4)).decode())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TagrayError(
            f"This {type(value).__name__} cannot be sent to the cluster ({error}). Name it, as in "
            "searcher='optuna', or run the script as a batch job with cluster/sweep.sbatch."
        ) from None
    return text


def unpacked(text: str) -> Any:
    return _OnlyTunesClasses(io.BytesIO(base64.b64decode(text))).load()


class _OnlyTunesClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _ARRAYS:  # A seeded sampler's state.
            return super().find_class(module, name)
        found = super().find_class(module, name) if f"{module}.".startswith(_SENT) else None
        if not getattr(found, "__module__", "").startswith(_SENT):
            raise pickle.UnpicklingError(f"it holds {module}.{name}")
        return found
