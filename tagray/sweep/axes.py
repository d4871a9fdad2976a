"""Tuned and compared axes, and the grid points that they span for a method."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from tagray.errors import TagrayError, unknown
from tagray.limits import MAX_RUNS
from tagray.sweep.spaces import Space, is_domain, is_range, parse_range

if TYPE_CHECKING:
    from tagray.training.method import Method, TrainConfig

Axes = Mapping[str, Any]
"""A list or a Tune domain by `KEY`, for every method that has it, or by `METHOD.KEY`."""


class Choice(NamedTuple):
    config: TrainConfig
    tuned: dict[str, Any]
    """Without the axes of one value, which leave nothing to choose."""
    compared: dict[str, Any]


def parse_axes(options: Sequence[str]) -> dict[str, Any]:
    """From `KEY=V1,V2` options. Values stay text until a method's config reads them."""
    axes: dict[str, Any] = {}
    for option in options:
        key, _, listed = (part.strip() for part in option.partition("="))
        values = _values(listed)
        if not key or not values or not all(values):
            raise TagrayError(f"Cannot read the axis {option!r}. Write it as KEY=V1,V2.")
        if key in axes and (is_range(listed) or is_domain(axes[key])):
            raise TagrayError(f"The axis {key} is given twice, and a range cannot be added to.")
        if is_range(listed):
            axes[key] = parse_range(listed)
        else:
            axes.setdefault(key, []).extend(None if v.lower() == "none" else v for v in values)
    return axes


def _values(listed: str) -> list[str]:
    """A value in double quotes may hold commas."""
    try:
        rows = csv.reader([listed.replace("\n", "\\n")], skipinitialspace=True)
        return [value.strip() for value in next(rows, [])]
    except csv.Error:
        return []


def check_axes(axes: Axes, methods: Mapping[str, type[Method]], tuned: bool) -> None:
    """Each axis must apply to at least one of the study's methods."""
    for name, values in axes.items():
        owner, _, key = name.rpartition(".")
        if owner and owner not in methods:
            raise unknown("method", owner, methods, f"The axis {name} must name one in this study.")
        owners = [owner] if owner else list(methods)
        keys = {field for method in owners for field in methods[method].Config.model_fields}
        if key not in keys:
            raise unknown(f"parameter of {' or '.join(owners)}", key, keys)
        if not is_domain(values):
            if not values:
                raise TagrayError(f"The axis {name} has no values.")
        elif not tuned or key == "encoder":
            raise TagrayError(f"Each value of {name} gets a row, so list them. It has a range.")
        elif values.is_function():
            raise TagrayError(f"The axis {name} cannot be sample_from. Use a range or a choice.")


def for_method(axes: Mapping[str, Any], name: str, method: type[Method]) -> dict[str, Any]:
    """The entries that apply to a method, by bare key. `METHOD.KEY` overrides `KEY`."""
    general = {key: value for key, value in axes.items() if key in method.Config.model_fields}
    prefix = f"{name}."
    return general | {k.removeprefix(prefix): v for k, v in axes.items() if k.startswith(prefix)}


class Mismatch(TagrayError):
    """Values that are each valid do not go together, such as a width and a number of heads."""


def go_together(
    name: str,
    method: type[Method],
    defaults: Mapping[str, Any],
    compared: Axes,
    setting: Mapping[str, Any],
) -> bool:
    try:
        for row in Space(compared).settings():
            configured(name, method, {**defaults, **setting, **row})
    except Mismatch:
        return False
    return True


def configured(name: str, method: type[Method], values: Mapping[str, Any]) -> TrainConfig:
    try:
        return method.Config(**values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise Mismatch(f"{name}: {reason}.") from None
        place = f"{name}.{first['loc'][0]}"
        if first["type"] == "missing":
            raise TagrayError(f"{place} has no default. Give it a value with --set.") from None
        raise TagrayError(f"{place} cannot be {first['input']!r}. {reason}.") from None


def choices(
    name: str, method: type[Method], defaults: Mapping[str, Any], tuned: Space, compared: Axes
) -> Iterator[Choice]:
    """Each distinct combination of the axes' values. `defaults` fill in the other keys."""
    if (size := tuned.budget * prod(map(len, compared.values()))) > MAX_RUNS:
        raise TagrayError(
            f"The grid of {name} has {size:,} points; the limit is {MAX_RUNS:,} runs."
        )
    # The encoder is part of a row's name already.
    shown = tuned.varying, [key for key in compared if key != "encoder"]
    seen = set()
    for setting, row in product(tuned.settings(), Space(compared).settings()):
        config = configured(name, method, {**defaults, **setting, **row})
        if (identity := config.model_dump_json()) not in seen:
            seen.add(identity)
            yield Choice(config, *({key: getattr(config, key) for key in keys} for keys in shown))
