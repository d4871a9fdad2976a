"""Triton kernels for dropout and sparse products. Reach them through `devices.gpu_kernels`.

torch's own operators would write out each mask, and each run's copy of a sparse pattern. Tensors
here are [runs, heads, ...] with any leading strides, so that an expanded or a transposed one needs
no copy.
"""

import os
from collections.abc import Callable
from inspect import signature
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Unset, it makes each worker warn.


def _kernel(function: Callable[..., None]) -> Any:
    """Compiled once, and not again for each size's divisors."""
    names = [name for name in signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names)


def _in_rows(x: Tensor) -> Tensor:
    """The kernels read along the last axis."""
    return x if x.stride(-1) == 1 else x.contiguous()


def dropout(x: Tensor, rows: Tensor, columns: Tensor, threshold: int, scale: float) -> Tensor:
    """x [runs, rows, columns] times `scale`, or 0 where its two words' product is too small."""
    x, out, (runs, height, width) = _in_rows(x), x.new_empty(x.shape), x.shape
    grid = (triton.cdiv(runs * height, 8), triton.cdiv(width, 128))
    words = rows.expand(runs, height).contiguous(), columns
    _dropout[grid](out, x, *words, threshold, scale, *x.shape, *x.stride()[:2], ROWS=8, COLUMNS=128)
    return out


@_kernel
def _dropout(
    out, x, row_words, column_words, threshold, scale, runs, height, width, x_run, x_row,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row, is_column = row < runs * height, column < width
    word = tl.load(row_words + row, is_row) * tl.load(column_words + column, is_column)
    run, own_row = (row // height).to(tl.int64), (row % height).to(tl.int64)
    value = tl.load(x + run * x_run + own_row * x_row + column, is_row & is_column)
    value *= tl.where(word >= threshold, scale, 0.0)
    tl.store(out + row.to(tl.int64) * width + column, value, is_row & is_column)


def multiply(offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """A CSR matrix with values [runs, heads, non-zeros], times x [runs, heads, width, f]."""
    (runs, heads, _, f), height = x.shape, len(offsets) - 1
    x, out = _in_rows(x), x.new_empty(runs, height, heads, f)
    _multiply[height, triton.cdiv(runs * heads * f, 128)](
        out, offsets, columns, values, x, runs, heads, height, f, *values.stride(), *x.stride()[:3],
        ENTRIES=16, LANES=128,
    )  # fmt: skip
    return out.transpose(1, 2)


@_kernel
def _multiply(
    out, offsets, columns, values, x, runs, heads, height, f,
    values_run, values_head, values_entry, x_run, x_head, x_row,
    ENTRIES: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    # A program has one row, and a lane one run's and head's feature.
    row, lane = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    run, place = (lane // (heads * f)).to(tl.int64), lane % (heads * f)
    head, is_lane = (place // f).to(tl.int64), run < runs
    values += run * values_run + head * values_head
    x += run * x_run + head * x_head + place % f
    total = tl.zeros((LANES,), out.dtype.element_ty)
    first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    lane_end = tl.where(is_lane, end, 0)
    while first < end:
        for step in tl.static_range(ENTRIES):  # Unrolled, so that a hub's loads overlap.
            entry = first + step
            column, real = tl.load(columns + entry, entry < end, 0), entry < lane_end
            value = tl.load(values + entry * values_entry, real, 0)
            total += value * tl.load(x + column * x_row, real, 0)
        first += ENTRIES
    tl.store(out + (run * height + row) * heads * f + place, total, is_lane)


def inner_products(rows: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """[runs, heads, non-zeros]: left[..., row, :] · right[..., column, :] for each non-zero."""
    left, right, (runs, heads, _, f) = _in_rows(left), _in_rows(right), left.shape
    out = left.new_empty(runs, len(rows), heads)
    _inner_products[triton.cdiv(len(rows) * heads, 128), runs](
        out, rows, columns, left, right, len(rows), heads, f,
        *left.stride()[:3], *right.stride()[:3], PAIRS=128, FEATURES=8,
    )  # fmt: skip
    return out.transpose(1, 2)


@_kernel
def _inner_products(
    out, rows, columns, left, right, entries, heads, f,
    left_run, left_head, left_row, right_run, right_head, right_row,
    PAIRS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    run, entry, head = tl.program_id(1).to(tl.int64), pair // heads, pair % heads
    is_pair = entry < entries
    left += run * left_run + head * left_head + tl.load(rows + entry, is_pair, 0) * left_row
    right += run * right_run + head * right_head + tl.load(columns + entry, is_pair, 0) * right_row
    total, first = tl.zeros((PAIRS, FEATURES), out.dtype.element_ty), 0
    while first < f:
        feature = (first + tl.arange(0, FEATURES))[None, :]
        real = is_pair[:, None] & (feature < f)
        own = tl.load(left[:, None] + feature, real, 0)
        total += own * tl.load(right[:, None] + feature, real, 0)
        first += FEATURES
    tl.store(out + run * entries * heads + pair, tl.sum(total, 1), is_pair)
