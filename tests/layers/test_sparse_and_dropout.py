import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tagray.layers.dropout import hashed_dropout
from tagray.layers.sparse import Pattern, SparseMatrix


def random_matrix(rows, width, density):
    dense = torch.randn(rows, width).double() * (torch.rand(rows, width) < density)
    offsets = torch.cat([torch.zeros(1).long(), (dense != 0).sum(1).cumsum(0)])
    return SparseMatrix(Pattern(offsets, dense.nonzero()[:, 1], width), dense[dense != 0]), dense


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([0, 0.3, 1]), st.integers(0, 99))
def test_linear_and_its_gradient_equal_the_dense_ones(rows, width, density, seed):
    torch.manual_seed(seed)
    sparse, dense = random_matrix(rows, width, density)
    linear, picked = torch.nn.Linear(width, 3).double(), torch.randint(rows, (5,))
    for ours, theirs in ((sparse, dense), (sparse[picked], dense[picked])):
        assert_close(linear(ours), linear(theirs))
        gradients = [
            torch.autograd.grad(linear(x).sin().sum(), linear.weight) for x in (ours, theirs)
        ]
        assert_close(*gradients)


@given(st.integers(1, 6), st.integers(1, 3), st.sampled_from([0, 0.4, 1]), st.integers(0, 99))
def test_gradients_reach_each_heads_values(size, heads, density, seed):
    torch.manual_seed(seed)
    pattern = random_matrix(size, size, density)[0].pattern
    values = torch.randn(heads, len(pattern.columns)).double().requires_grad_()
    x = torch.randn(heads, size, 2).double().requires_grad_()
    dense = x.new_zeros(heads, size, size)
    dense[:, pattern.rows, pattern.columns] = values
    ours, theirs = SparseMatrix(pattern, values) @ x, dense @ x
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), (values, x)) for y in (ours, theirs)))


def test_sparse_dropout_equals_dense_dropout():
    sparse, dense = random_matrix(20, 30, 0.3)
    keys = torch.arange(20) + 5
    assert_close(hashed_dropout(sparse, 0.4, keys).to_dense(), hashed_dropout(dense, 0.4, keys))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_is_unbiased_and_uncorrelated(p):
    dropped = hashed_dropout(torch.ones(20_000, 64), p, torch.arange(20_000) + (3 << 40))
    assert ((dropped == 0).float().mean(0) - p).abs().max() < 0.015
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert (dropped.T.corrcoef() - torch.eye(64)).abs().max() < 0.04
    next_row = torch.stack([dropped[1:].flatten(), dropped[:-1].flatten()]).corrcoef()[0, 1]
    assert next_row.abs() < 0.01
