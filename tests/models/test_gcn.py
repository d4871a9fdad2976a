import torch
from helpers import opened, small_study
from torch.testing import assert_close
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_undirected

from tagray.training.batch import Batch
from tagray.training.loop import new_model


def test_equals_pygs_layers_with_the_same_weights(lm):
    trial, graph = opened(small_study("gcn", lm), sparse=True)
    model = new_model(trial.method, trial.config, graph, seed=0)
    edge_index = to_undirected(torch.from_numpy(trial.graph.edges).T)
    x = graph.nodes["x"].to_dense()
    for depth, layer in enumerate(model.layers):
        torch.nn.init.normal_(layer.bias)
        conv = GCNConv(layer.lin.in_features, layer.lin.out_features).double()
        conv.load_state_dict(layer.state_dict())
        x = conv(x.relu() if depth else x, edge_index)
    assert_close(model(Batch(graph, model.hops, None)), x)
