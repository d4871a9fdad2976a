"""Length-aware batches."""

from collections.abc import Callable, Iterator, Sequence
from math import log2
from typing import Any

from tagray.devices import free_bytes, is_out_of_memory

_SHARE_OF_FREE = 0.8


def by_length(lengths: Sequence[int], token_budget: int) -> Iterator[list[int]]:
    """Row numbers, longest first, in batches of up to `token_budget` with their padding."""
    order, start = sorted(range(len(lengths)), key=lambda row: -lengths[row]), 0
    while start < len(order):
        size = max(1, token_budget // lengths[order[start]])
        yield order[start : start + size]
        start += size


def tokens_that_fit(model: Any, values_per_token: int, on_cpu: int) -> int:
    """A batch's budget: on a GPU from its free memory, and on a CPU where it is fastest."""
    if model.device.type != "cuda":
        return on_cpu
    free = free_bytes(model.device)
    # A power of two, since in 16 bits a result depends a little on its batch.
    return 2 ** int(log2(max(1, _SHARE_OF_FREE * free / (values_per_token * model.dtype.itemsize))))


def map_batches[Result](
    function: Callable[[list[int]], Sequence[Result]], lengths: Sequence[int], token_budget: int
) -> list[Result]:
    """Call `function` on batches of row numbers, and return its results in row order.

    The longest come first, so that running out of memory halves the budget early.
    """
    results: dict[int, Result] = {}
    while waiting := [row for row in range(len(lengths)) if row not in results]:
        try:
            for places in by_length([lengths[row] for row in waiting], token_budget):
                batch = [waiting[place] for place in places]
                results.update(zip(batch, function(batch), strict=True))
        except (RuntimeError, MemoryError) as error:
            if len(batch) == 1 or not is_out_of_memory(error):
                raise
            token_budget = len(batch) * lengths[batch[0]] // 2
    return [results[row] for row in range(len(lengths))]
