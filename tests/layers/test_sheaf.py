import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_geometric.utils import get_laplacian, to_dense_adj

from tagray.layers.block import Block
from tagray.layers.sheaf import RestrictionMaps, SheafLayer, sheaf_laplacian

NODES, STALK, CHANNELS = 7, 3, 2
EDGES = torch.tensor([[0, 1], [0, 2], [1, 2], [2, 3], [3, 4], [1, 5]])
SOURCE, TARGET = torch.cat([EDGES, EDGES.flip(1)]).T
DEGREE = TARGET.bincount(minlength=NODES).double()
KINDS = ["diagonal", "orthogonal", "general"]


def block(scale):
    return Block(SOURCE, TARGET, torch.ones(len(SOURCE)).double(), scale, NODES)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def inputs():
    x = torch.randn(NODES, STALK, CHANNELS).double()
    return x, torch.randn(len(EDGES), 4).double().repeat(2, 1)


def dense_laplacian(own):
    """δᵀδ, where row e of δ x is F_u x_u - F_v x_v. Each node's map is taken from its own arc."""
    maps = torch.diag_embed(own[..., 0]) if own.size(-1) == 1 else own
    coboundary = torch.zeros(len(EDGES), STALK, NODES, STALK).double()
    for edge, (u, v) in enumerate(EDGES):
        coboundary[edge, :, u] = maps[edge + len(EDGES)]
        coboundary[edge, :, v] = -maps[edge]
    coboundary = coboundary.view(len(EDGES) * STALK, -1)
    return coboundary.T @ coboundary


@pytest.mark.parametrize("kind", KINDS)
def test_laplacian_is_the_dense_coboundary_product(kind):
    maps, plain = randomised(RestrictionMaps(kind, STALK, CHANNELS, 4)), block(DEGREE * 0 + 1)
    x, edge_attr = inputs()
    own, other = maps(x, edge_attr, plain)
    expected = dense_laplacian(own) @ x.flatten(0, 1)
    assert_close(sheaf_laplacian(x, own, other, plain).flatten(0, 1), expected)


@pytest.mark.parametrize("identity", [torch.ones(STALK, 1), torch.eye(STALK)])
def test_identity_maps_give_the_graph_laplacian(identity):
    x, _ = inputs()
    maps = identity.double().expand(len(SOURCE), -1, -1)
    index, weight = get_laplacian(torch.stack([SOURCE, TARGET]), num_nodes=NODES)
    laplacian = to_dense_adj(index, edge_attr=weight)[0].double()
    found = sheaf_laplacian(x, maps, maps, block(DEGREE * 0 + 1))
    assert_close(found.flatten(1), laplacian @ x.flatten(1))


@pytest.mark.parametrize("kind", KINDS)
def test_layer_follows_the_dense_formula(kind):
    layer, scaled = randomised(SheafLayer(kind, STALK, CHANNELS, 4)), block((DEGREE + 1).rsqrt())
    x, edge_attr = inputs()
    scale = scaled.scale.repeat_interleave(STALK).diag()
    laplacian = scale @ dense_laplacian(layer.maps(x, edge_attr, scaled)[0]) @ scale
    left = torch.kron(torch.eye(NODES).double(), layer.left)
    edges = F.one_hot(TARGET, NODES).double().T @ edge_attr / (DEGREE[:, None] + 1)
    message = layer.edge_message(edges).view(-1, CHANNELS)
    update = F.elu(laplacian @ left @ x.flatten(0, 1) @ layer.right + message)
    expected = (1 + layer.epsilon.tanh()) * x - update.view_as(x)
    assert_close(layer(x, edge_attr, scaled), expected)


def test_orthogonal_maps_are_orthogonal_and_differ():
    maps = randomised(RestrictionMaps("orthogonal", STALK, CHANNELS, 4))
    own, other = maps(*inputs(), block(DEGREE))
    assert_close(own.mT @ own, torch.eye(STALK).double().expand_as(own))
    assert (own - other).abs().amax((1, 2)).min() > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_maps_depend_on_both_ends_and_the_edge(kind):
    maps = randomised(RestrictionMaps(kind, STALK, CHANNELS, 4))
    x, edge_attr = (tensor.requires_grad_() for tensor in inputs())
    own, _ = maps(x, edge_attr, block(DEGREE))
    (own[0] * torch.randn_like(own[0])).sum().backward()
    assert x.grad.flatten(1).any(1).nonzero().flatten().tolist() == [0, 1]
    assert edge_attr.grad.any(1).nonzero().flatten().tolist() == [0]
