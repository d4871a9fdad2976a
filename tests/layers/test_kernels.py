"""The Triton kernels against torch's own operators. Without a GPU they are interpreted."""

from unittest.mock import patch

import pytest
import torch
from helpers import needs_gpu, random_matrix
from torch.func import vmap
from torch.testing import assert_close

from tagray.devices import default_device, gpu_kernels
from tagray.layers import kernels
from tagray.layers.dropout import hashed_dropout
from tagray.layers.sparse import Pattern, SparseMatrix


def assert_paths_agree(function, *inputs):
    """In the result and in the gradients."""
    found = []
    for device, module in (("cpu", None), (default_device(), kernels)):
        own = [x.to(device).requires_grad_() for x in inputs]
        with (
            patch("tagray.layers.dropout.gpu_kernels", return_value=module),
            patch("tagray.layers.sparse.gpu_kernels", return_value=module),
        ):
            result = function(*own)
            found.append([result, *torch.autograd.grad(result.sin().sum(), own)])
    assert_close(*found, check_device=False)


@pytest.mark.parametrize("shape", [(1, 1), (37,), (37, 300), (9, 4, 5)])
@pytest.mark.parametrize("shared", [True, False])
def test_dropout(shape, shared):
    torch.manual_seed(0)
    keys = torch.randint(2**62, (3, shape[0]))
    each_run = vmap(lambda x, keys: hashed_dropout(x, 0.3, keys), (None if shared else 0, 0))
    x = torch.randn(shape if shared else (3, *shape))
    assert_paths_agree(lambda x: each_run(x, keys.to(x.device)), x)


@pytest.mark.parametrize("density", [0, 0.1, 1])
@pytest.mark.parametrize(
    ("values_shape", "dense_shape"), [((), ()), ((), (3,)), ((3,), (3,)), ((3, 4), (3, 4))]
)
def test_sparse_products(density, values_shape, dense_shape):
    torch.manual_seed(0)
    pattern = random_matrix(21, 40, density)[0].pattern

    def product(values, x):
        own = Pattern(pattern.offsets.to(x.device), pattern.columns.to(x.device), pattern.width)
        return SparseMatrix(own, values) @ x.mT

    values = torch.randn(*values_shape, len(pattern.columns)).double()
    assert_paths_agree(product, values, torch.randn(*dense_shape, 13, 40).double())


@needs_gpu
def test_torchs_operators_stand_in_where_triton_fails(monkeypatch):
    assert gpu_kernels(torch.device("cuda", 0)) is kernels
    monkeypatch.setattr("tagray.layers.kernels.dropout", None)
    with pytest.warns(UserWarning, match="without Triton"):
        assert gpu_kernels.__wrapped__(torch.device("cuda", 0)) is None
