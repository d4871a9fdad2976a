import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import cache, opened, small_study, toy_graph, train_here
from torch.testing import assert_close
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import subgraph, to_undirected

from tagray import TagrayError
from tagray.models.engine import _layers
from tagray.sweep.plan import plan_study
from tagray.training import loop


def members(graph, root):
    table = graph.tables["subgraphs"]
    return table["members"][slice(*table["member_offsets"][root : root + 2])].tolist()


def test_only_the_layers_used_are_cached(lm, empty_cache):
    trial, _ = opened(small_study("engine", lm, settings={"lm_layers": "0+2"}))
    states = cache()[trial.inputs.nodes["x0"].source].arrays()
    assert states.keys() == {"mean0", "mean"}
    ids = transformers.AutoTokenizer.from_pretrained(lm)(trial.graph.texts[7], return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(lm)(ids.input_ids, output_hidden_states=True)
    for name, layer in (("mean0", 0), ("mean", 2)):
        mean = expected.hidden_states[layer][0].mean(0).detach()
        np.testing.assert_allclose(states[name][7], mean, atol=1e-5)


def test_the_authors_layers_scale_to_the_depth(lm, encoder):
    deep = type("Model", (), {"depth": 32})
    assert _layers(None, deep) == [0, 5, 10, 15, 20, 25, 32]
    assert list(
        plan_study(small_study("engine", lm, lms=[encoder])).work.trials[0].inputs.nodes
    ) == [*("x0", "x1", "x2")]
    with pytest.raises(TagrayError, match=r"layer 5, but those of tiny-llama go from 0 .* to 2"):
        plan_study(small_study("engine", lm, settings={"lm_layers": "0+5"}))


def test_both_samplers_stay_near_the_root(lm):
    trial, ego = opened(small_study("engine", lm, settings={"hops": 2}))
    _, walk = opened(small_study("engine", lm, settings={"sampler": "walk", "walk_steps": 6}))
    _, near = opened(small_study("engine", lm, settings={"sampler": "walk", "restart": 1 - 1e-9}))
    network, furthest = nx.empty_graph(90), 0
    network.add_edges_from(trial.graph.edges.tolist())
    for root in network:
        assert {root, *members(ego, root)} == set(nx.ego_graph(network, root, 2))
        assert set(members(near, root)) == set(network[root])
        walked = network.subgraph([root, *members(walk, root)])
        assert len(walked) <= 7
        furthest = max(furthest, nx.eccentricity(walked, root))  # Raises unless it is connected.
    assert furthest > 2


@pytest.mark.parametrize("mix", ["before", "after"])
def test_the_ladders_follow_the_equations_on_each_subgraph(lm, mix):
    trial, graph = opened(small_study("engine", lm, settings={"mix": mix, "sampler": "walk"}))
    model, roots = loop.new_model(trial.method, trial.config, graph, 0), [3, 89, 40]
    edges, expected = to_undirected(torch.from_numpy(trial.graph.edges).T), []
    for ladder in model.ladders:
        torch.nn.init.normal_(ladder.omega, std=0.1)
    for root in roots:
        nodes, z = torch.tensor([root, *members(graph, root)]), None
        inside, _ = subgraph(nodes, edges, relabel_nodes=True, num_nodes=90)
        for ladder in model.ladders:
            gnn = SAGEConv(16, 16).double()
            gnn.load_state_dict(ladder.layers[0].state_dict())
            x = ladder.projection(graph.nodes[ladder.name][nodes])
            share = (ladder.omega / 0.1).sigmoid()
            if z is None:
                z = F.elu(gnn(x, inside))
            elif mix == "after":
                z = share * F.elu(gnn(x, inside)) + (1 - share) * z
            else:
                z = F.elu(gnn(share * x + (1 - share) * z, inside))
        expected.append(ladder.head(torch.cat([z[0], z.mean(0)])))
    assert_close(model(model.batch(graph, torch.tensor(roots))), torch.stack(expected))


def test_early_exit_stops_where_two_heads_agree_and_skips_the_rest(lm):
    trial, graph = opened(small_study("engine", lm))
    config = trial.config.model_copy(update={"early_exit": True})
    model = loop.new_model(trial.method, config, graph, 0)
    batch, seen = model.batch(graph, torch.arange(90)), []
    heads = torch.stack(model.each_head(batch))
    model.ladders[2].register_forward_pre_hook(lambda _, args: seen.append(args[0].num_outputs))
    found, early = model.read_out(batch), heads[0].argmax(1) == heads[1].argmax(1)
    assert 0 < early.sum() < 90
    assert seen == [90 - early.sum()]
    assert found["ladders"].tolist() == (3 - early.long()).tolist()
    assert_close(found["logits"], heads[1].where(early[:, None], heads[2]))


@pytest.mark.parametrize("executor", ["plain", "stacked"])
def test_rows_that_differ_only_in_the_exit_are_trained_once(lm, executor, monkeypatch):
    trained, fit = [], loop.fit
    monkeypatch.setattr(loop, "fit", lambda e, *a: trained.extend(e.schedules) or fit(e, *a))
    options = {"compare": {"early_exit": [False, True]}, "seeds": [0, 1], "executor": executor}
    results, store = train_here(small_study("engine", lm, toy_graph(noise=0.5), **options))
    assert (len(trained), results.complete, len(results.table)) == (2, True, 2)
    run = results.runs.iloc[-1]
    notes = pd.read_csv(store.notes_file(run["run_id"]))
    assert 2 <= run["test_ladders"] < 3
    assert run["test_ladders"] == notes["ladders"][store.outputs(run["run_id"])["test"]].mean()
