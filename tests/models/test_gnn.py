import pytest
import torch
import torch.nn.functional as F
from helpers import opened, small_study
from torch.testing import assert_close
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import to_undirected

from tagray import TagrayError
from tagray.layers.convolutions import SAGELayer
from tagray.sweep.plan import plan_study
from tagray.training.batch import Batch
from tagray.training.fields import PADDING
from tagray.training.loop import new_model

PYG = {
    "gcn": ([lambda i: GCNConv(i, 64), lambda i: GCNConv(i, 3)], F.relu),
    "gat": ([lambda i: GATConv(i, 8, heads=8), lambda i: GATConv(i, 3)], F.elu),
    "sage": (
        [lambda i: SAGEConv(i, 64), lambda i: SAGEConv(i, 3)],
        lambda x: F.normalize(x.relu()),
    ),
}


def edge_index(trial):
    return to_undirected(torch.from_numpy(trial.graph.edges).T)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("name", PYG)
def test_equals_pygs_layers_with_the_same_weights(lm, name, sparse):
    trial, graph = opened(small_study(name, lm), sparse=sparse)
    model = new_model(trial.method, trial.config, graph, seed=0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    x, (layers, activation) = graph.nodes["x"].to_dense(), PYG[name]
    for depth, (ours, make) in enumerate(zip(model.layers, layers, strict=True)):
        theirs = make(x.size(1)).double()
        theirs.load_state_dict(ours.state_dict())
        x = theirs(activation(x) if depth else x, edge_index(trial))
    assert_close(model(Batch(graph, model.hops, None)), x)
    outputs = torch.tensor([5, 88, 20])
    assert_close(model(model.batch(graph, outputs)), x[outputs])


def test_the_pooling_aggregator_equals_pygs(lm):
    trial, graph = opened(small_study("sage", lm))
    x, [block] = torch.randn(graph.num_nodes, 6).double(), Batch(graph, 1, None).blocks
    ours, theirs = SAGELayer(6, 4, 6).double(), SAGEConv(6, 4, "max", project=True).double()
    theirs.load_state_dict(ours.state_dict())
    assert_close(ours(x, block), theirs(x, edge_index(trial)))


def test_sage_samples_uniformly_and_anew_at_each_step(lm):
    trial, graph = opened(small_study("sage", lm, settings={"fanout": 3, "outer_fanout": 2}))
    model, degree = new_model(trial.method, trial.config, graph, 0), graph.arcs.offsets.diff()
    hub, steps = degree.argmax(), 2000
    fields = model.fields(graph, hub.expand(steps, 1), torch.arange(steps) * 2**33)
    first, rest = fields.arcs.tensor_split(fields.arc_counts[:1], dim=1)
    assert first.size(1) == 3
    arcs, counts = first.unique(return_counts=True)
    assert (graph.arcs.rows[arcs] == hub).all()
    assert_close(counts / steps, (3 / degree[hub]).expand(degree[hub]), atol=0.04, rtol=0)
    neighbours = graph.arcs.columns[first]
    assert (rest != PADDING).sum(1).tolist() == degree[neighbours].clamp(max=2).sum(1).tolist()


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_depth_norm_and_residual_follow_the_formula(lm, norm):
    settings = {"num_layers": 3, "norm": norm, "residual": True}
    trial, graph = opened(small_study("gcn", lm, settings=settings))
    model, batch = new_model(trial.method, trial.config, graph, 0), Batch(graph, 3, None)
    x, axis = graph.nodes["x"], int(norm == "layer")
    for depth in range(3):
        if depth:
            spread = (x.var(axis, correction=0, keepdim=True) + 1e-5).sqrt()
            x = ((x - x.mean(axis, keepdim=True)) / spread).relu()
        x = model.layers[depth](x, batch.blocks[0]) + model.residuals[depth](x)
    assert_close(model(batch), x)


def test_heads_must_divide_the_width(lm):
    with pytest.raises(TagrayError, match=r"gat: hidden \(64\) must be a multiple of heads \(7\)"):
        plan_study(small_study("gat", lm, settings={"heads": 7}))
