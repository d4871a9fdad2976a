"""Length-aware batches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tagray.devices import is_out_of_memory

Result = TypeVar("Result")


def map_batches(
    function: Callable[[list[int]], Sequence[Result]], lengths: Sequence[int], token_budget: int
) -> list[Result]:
    """Call `function` on batches of row numbers, and return its results in row order.

    Rows of like length go together, up to `token_budget` with their padding. The longest come
    first, so that running out of memory halves the budget early.
    """
    waiting = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    results: dict[int, Result] = {}
    while waiting:
        batch = waiting[: max(1, token_budget // lengths[waiting[0]])]
        try:
            results.update(zip(batch, function(batch), strict=True))
        except (RuntimeError, MemoryError) as error:
            if len(batch) == 1 or not is_out_of_memory(error):
                raise
            token_budget = len(batch) * lengths[batch[0]] // 2
        else:
            waiting = waiting[len(batch) :]
    return [results[row] for row in range(len(lengths))]
