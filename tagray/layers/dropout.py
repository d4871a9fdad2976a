"""Dropout whose mask is a hash of (step, call, node, column).

A generator's stream would change with the size of a stack, with padding and with the other nodes
in a batch. This mask does not, so every executor trains the same run.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tagray.layers.sparse import SparseMatrix


def hashed_dropout[Matrix: (Tensor, SparseMatrix)](x: Matrix, p: float, row_keys: Tensor) -> Matrix:
    """Drop entries of x [rows, ...] with probability p. Equal int64 keys give equal row masks."""
    rows = scramble(row_keys)
    # A random word times a fixed odd one is uniform, so each entry costs one multiplication.
    threshold = int((p - 0.5) * 2**32)
    if isinstance(x, SparseMatrix):
        pattern = x.pattern
        columns = _column_words(pattern.width, rows.device).index_select(0, pattern.columns)
        keep = rows.index_select(0, pattern.rows) * columns >= threshold
        return replace(x, values=x.values * keep / (1 - p))
    keep = rows[:, None] * _column_words(x.shape[1:].numel(), rows.device) >= threshold
    return x * (keep.view(x.shape).to(x.dtype) / (1 - p))


def _column_words(width: int, device: torch.device) -> Tensor:
    return scramble(torch.arange(1, width + 1, device=device)) | 1


def scramble(keys: Tensor) -> Tensor:
    """int64 to well-mixed int32. The products wrap around."""
    keys = keys * 0x2545F4914F6CDD1D
    keys = (keys ^ (keys >> 32)) * 0x5851F42D4C957F2D
    return (keys >> 32).int()
