"""A sparse matrix of constant pattern that multiplies dense ones, also under `torch.func.vmap`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Pattern:
    """Where the non-zeros are, in CSR form."""

    offsets: Tensor
    columns: Tensor
    width: int

    @cached_property
    def rows(self) -> Tensor:
        return torch.repeat_interleave(self.offsets.diff())

    @cached_property
    def transposed(self) -> tuple[Pattern, Tensor]:
        """The transpose's pattern, and the order in which it takes the values."""
        order = self.columns.argsort(stable=True)
        offsets = _offsets(self.columns, self.width)
        return Pattern(offsets, self.rows[order], len(self.offsets) - 1), order

    def multiply(self, values: Tensor, dense: Tensor) -> Tensor:
        """[..., rows, f] from dense [..., width, f], and values [..., non-zeros] or [non-zeros]."""
        columns, starts, shape = self.columns, self.offsets[:-1], dense.shape
        if dense.dim() > 2:  # One block-diagonal product serves all runs and heads.
            block = torch.arange(shape[:-2].numel(), device=dense.device)[:, None]
            columns, starts = columns + block * self.width, starts + block * len(columns)
            values = values.expand(*shape[:-2], -1)
        product = F.embedding_bag(
            columns.flatten(),
            dense.detach().reshape(-1, shape[-1]).contiguous(),
            starts.flatten(),
            mode="sum",
            per_sample_weights=values.flatten(),
        )
        return product.view(*shape[:-2], -1, shape[-1])


@dataclass(frozen=True)
class SparseMatrix:
    """An `nn.Linear` accepts it as input."""

    pattern: Pattern
    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.pattern.offsets) - 1, self.pattern.width

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _Product.apply(self.pattern, self.values, dense)

    def __getitem__(self, rows: Tensor) -> SparseMatrix:
        entries, owner = ragged_entries(self.pattern.offsets, rows)
        offsets = _offsets(owner, len(rows))
        pattern = Pattern(offsets, self.pattern.columns[entries], self.pattern.width)
        return SparseMatrix(pattern, self.values[entries])

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(self.shape)
        return dense.index_put_((self.pattern.rows, self.pattern.columns), self.values)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.linear:
            return NotImplemented
        x, weight, bias = args
        return x @ weight.T if bias is None else x @ weight.T + bias


def ragged_entries(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The positions offsets[r]:offsets[r + 1] of these rows, and for each its place in `rows`."""
    starts = offsets[rows]
    counts = offsets[rows + 1] - starts
    owner = torch.repeat_interleave(counts)
    shift = starts - (counts.cumsum(0) - counts)
    return torch.arange(len(owner), device=rows.device) + shift[owner], owner


def _offsets(rows: Tensor, num_rows: int) -> Tensor:
    return F.pad(rows.bincount(minlength=num_rows).cumsum(0), (1, 0))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
        return pattern.multiply(values, dense)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pattern, values, dense = inputs
        ctx.save_for_backward(values, dense if values.requires_grad else None)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor | None, Tensor]:
        (values, dense), of_values = ctx.saved_tensors, None
        if dense is not None:  # torch's own gradient is quick for the values, and slow for `dense`.
            with torch.enable_grad():
                product = ctx.pattern.multiply(own := values.detach().requires_grad_(), dense)
            [of_values] = torch.autograd.grad(product, own, gradients)
        pattern, order = ctx.pattern.transposed
        return None, of_values, pattern.multiply(values.index_select(-1, order), gradients[0])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        (pattern, values, dense), (_, values_dim, dense_dim) = args, in_dims
        if values_dim is not None:
            values = values.movedim(values_dim, 0)
        if dense_dim is None:
            dense, dense_dim = dense.expand(info.batch_size, *dense.shape), 0
        return _Product.apply(pattern, values, dense.movedim(dense_dim, 0)), 0
