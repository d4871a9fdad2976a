"""Tuned and compared axes, and the grid points that they span for a method."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from tagray.errors import TagrayError, unknown

if TYPE_CHECKING:
    from tagray.training.method import Method, TrainConfig

Axes = Mapping[str, Sequence[Any]]
"""Values by `KEY`, for every method that has it, or by `METHOD.KEY`."""

MAX_RUNS = 100_000


class Choice(NamedTuple):
    config: "TrainConfig"
    tuned: dict[str, Any]
    """Without the axes of one value, which leave nothing to choose."""
    compared: dict[str, Any]


def parse_axes(options: Sequence[str]) -> dict[str, list[Any]]:
    """From `KEY=V1,V2` options. Values stay text until a method's config reads them."""
    axes: dict[str, list[Any]] = {}
    for option in options:
        key, _, listed = (part.strip() for part in option.partition("="))
        # A value in double quotes may hold commas.
        rows = csv.reader([listed.replace("\n", "\\n")], skipinitialspace=True)
        values = [value.strip() for value in next(rows, [])] if "\r" not in listed else []
        if not key or not values or not all(values):
            raise TagrayError(f"Cannot read the axis {option!r}. Write it as KEY=V1,V2.")
        axes.setdefault(key, []).extend(None if v.lower() == "none" else v for v in values)
    return axes


def check_axes(axes: Axes, methods: Mapping[str, type["Method"]]) -> None:
    """Each axis must apply to at least one of the study's methods."""
    for name, values in axes.items():
        owner, _, key = name.rpartition(".")
        if owner and owner not in methods:
            raise unknown("method", owner, methods, f"The axis {name} must name one in this study.")
        owners = [owner] if owner else list(methods)
        keys = {field for method in owners for field in methods[method].Config.model_fields}
        if key not in keys:
            raise unknown(f"parameter of {' or '.join(owners)}", key, keys)
        if not values:
            raise TagrayError(f"The axis {name} has no values.")


def for_method(axes: Mapping[str, Any], name: str, method: type["Method"]) -> dict[str, Any]:
    """The entries that apply to a method, by bare key. `METHOD.KEY` overrides `KEY`."""
    general = {key: value for key, value in axes.items() if key in method.Config.model_fields}
    prefix = f"{name}."
    return general | {k.removeprefix(prefix): v for k, v in axes.items() if k.startswith(prefix)}


def choices(
    name: str, method: type["Method"], defaults: Mapping[str, Any], tuned: Axes, compared: Axes
) -> Iterator[Choice]:
    """Each distinct combination of the axes' values. `defaults` fill in the other keys."""
    axes = {**tuned, **compared}
    if (size := prod(map(len, axes.values()))) > MAX_RUNS:
        raise TagrayError(
            f"The grid of {name} has {size:,} points; the limit is {MAX_RUNS:,} runs."
        )
    varying = [key for key in tuned if len(set(map(str, tuned[key]))) > 1]
    # The encoder is part of a row's name already.
    shown = [[key for key in keys if key != "encoder"] for keys in (varying, compared)]
    seen = set()
    for values in product(*axes.values()):
        try:
            config = method.Config(**{**defaults, **dict(zip(axes, values, strict=True))})
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ")
            if not first["loc"]:
                raise TagrayError(f"{name}: {reason}.") from None
            place = f"{name}.{first['loc'][0]}"
            raise TagrayError(f"{place} cannot be {first['input']!r}. {reason}.") from None
        if (identity := config.model_dump_json()) not in seen:
            seen.add(identity)
            yield Choice(config, *({k: getattr(config, k) for k in a} for a in shown))
