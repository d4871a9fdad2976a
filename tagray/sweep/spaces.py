"""A method's tuned axes: lists of values, and Tune's search spaces."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from math import inf, prod
from typing import Any

import numpy as np

from tagray.errors import TagrayError

DEFAULT_SAMPLES = 20
DRAWS_PER_SAMPLE = 20
"""How long to look for new settings, since a space may hold fewer than are asked for."""
_KINDS = "q?(?:log)?uniform|q?(?:log)?randint|q?randn"


def is_range(text: str) -> bool:
    return bool(re.fullmatch(rf"(?:{_KINDS})\(.*\)", text))


def parse_range(text: str) -> Any:
    """From `loguniform(1e-4,1e-2)`, or another of Tune's functions of numbers."""
    from ray import tune

    kind, _, arguments = text.partition("(")
    try:
        numbers = ast.literal_eval(f"({arguments[:-1]},)")
        if not all(type(number) in (int, float) for number in numbers):
            raise ValueError
        domain = getattr(tune, kind)(*numbers)
        domain.sample(random_state=np.random.RandomState(0))
    except ValueError, TypeError, SyntaxError, ArithmeticError, MemoryError, RecursionError:
        raise TagrayError(
            f"Cannot read the range {text!r}. Write it like uniform(0.1,0.5), "
            "loguniform(1e-4,1e-2) or randint(2,5), with the lower end first."
        ) from None
    return domain


def is_domain(value: Any) -> bool:
    """Without importing Ray, which a study of plain lists does not need yet."""
    return type(value).__module__ == "ray.tune.search.sample"


def rounded(value: Any) -> Any:
    """Short enough for a table, and to be typed again."""
    value = _plain(value)
    return float(f"{value:.4g}") if isinstance(value, float) else value


@dataclass(frozen=True)
class Space:
    axes: Mapping[str, Any]
    """By parameter, a list of values or a Tune domain."""
    samples: int | None = None
    """The most settings to try."""
    allows: Callable[[dict[str, Any]], bool] = lambda setting: True
    """Whether a drawn setting's values go together."""

    @property
    def varying(self) -> list[str]:
        return [k for k, axis in self.axes.items() if is_domain(axis) or len({*map(str, axis)}) > 1]

    @property
    def size(self) -> float:
        return prod(inf if is_domain(axis) else len(axis) for axis in self.axes.values())

    @property
    def budget(self) -> int:
        return int(min(self.size, self.samples or (DEFAULT_SAMPLES if self.size == inf else inf)))

    def settings(self) -> list[dict[str, Any]]:
        """The whole grid if the budget covers it, or else random draws.

        The draws are the same for every seed, and a larger budget starts with those of a smaller.
        """
        if self.size <= self.budget:
            return [dict(zip(self.axes, row, strict=True)) for row in product(*self.axes.values())]
        random, drawn = np.random.RandomState(0), dict[str, dict[str, Any]]()
        for _ in range(DRAWS_PER_SAMPLE * self.budget):
            setting = {key: _draw(self.axes[key], random) for key in sorted(self.axes)}
            if self.allows(setting):
                drawn[repr(setting)] = setting
            if len(drawn) == self.budget:
                break
        return list(drawn.values()) or [setting]  # Which then fails, and says why.

    def tidied(self, suggestion: Mapping[str, Any]) -> dict[str, Any]:
        return {k: rounded(v) if _is_span(self.axes[k]) else v for k, v in suggestion.items()}


def _is_span(axis: Any) -> bool:
    return is_domain(axis) and not hasattr(axis, "categories")


def _draw(axis: Any, random: np.random.RandomState) -> Any:
    if _is_span(axis):
        return rounded(axis.sample(random_state=random))
    values = getattr(axis, "categories", axis)
    return values[random.randint(len(values))]


def as_axis(value: Any) -> Any:
    if isinstance(value, dict) and "grid_search" in value:
        value = value["grid_search"]
    if is_domain(value) and not _is_span(value):
        return type(value)(as_list(value.categories)).uniform()
    return value if is_domain(value) else as_list(value)


def as_list(value: Any) -> list[Any]:
    """A single value stands for a list of one."""
    value = _plain(value)
    return list(map(_plain, value)) if isinstance(value, list | tuple | range) else [value]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
