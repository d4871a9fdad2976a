import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, toy_graph, train_here
from ray import cloudpickle

from tagray import Study, TagrayError, label_nodes
from tagray.data.splits import draw_split
from tagray.sweep.plan import plan_study
from tagray.training.tensors import Sizes

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-method.md").read_text(), re.S)[1]
LINEAR = """\
from torch import nn
from parts.maths import squash

class Net(nn.Module):
    def __init__(self, in_channels, out_channels, scale=1, bias=True, kind=None, act=squash):
        super().__init__()
        self.linear, self.scale = nn.Linear(in_channels, out_channels, bias), scale

    def forward(self, x, edge_index):
        import late
        return late.FACTOR * self.scale * squash(self.linear(x))
"""


def write(files, folder="."):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(dedent(text))


def project(folder=".", factor=3):
    files = {"my.py": LINEAR, "late.py": f"FACTOR = {factor}\n", "unused.py": ""}
    files["parts/maths.py"] = "from .base import tanh as squash\n"
    write(files | {"parts/base.py": "from torch import tanh\n"}, folder)


def study(*models, **fields):
    return Study(
        **{"models": models, "datasets": toy_graph(), "seeds": [0], "grid": {"epochs": 5}} | fields
    )


def test_the_docs_example_trains_as_a_plain_loop_does():
    assert len(EXAMPLE.splitlines()) < 40
    write({"smooth.py": EXAMPLE})
    graph = replace(toy_graph(), features=np.random.RandomState(0).rand(90, 8).astype("f"))
    results, store = train_here(study("smooth.py:SmoothGCN", datasets=graph, features="given"))
    assert results.table["model"].tolist() == ["SmoothGCN"]

    x = torch.from_numpy(graph.features)
    x = F.normalize((x - x.mean(0)) / x.std(0, correction=0))
    edges = torch.from_numpy(np.concatenate([graph.edges, graph.edges[:, ::-1]]).T.copy())
    train, labels = draw_split(graph, "random", 0).train, torch.from_numpy(graph.labels)
    exec(EXAMPLE, names := {})
    torch.manual_seed(0)
    model, losses = names["SmoothGCN"](8, 3), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-4)
    for _ in range(5):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x, edges)[train], labels[train]) + model.extra_loss()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    stored = store.outputs(results.runs["run_id"][0])["curve.train_loss"]
    np.testing.assert_allclose(stored, losses, rtol=1e-4)


@pytest.mark.parametrize("edited", ["my.py", "late.py", "parts/base.py", "unused.py"])
def test_an_edit_invalidates_its_runs_and_no_others(edited):
    project()
    write({"smooth.py": EXAMPLE})
    declared = study("my.py:Net", "smooth.py:SmoothGCN", "mlp")
    train_here(declared)
    Path(edited).write_text(Path(edited).read_text() + "CHANGED = 1\n")
    pending = [trial.runs[0].model for trial in plan_study(declared).pending().trials]
    assert pending == ["Net"] * (edited != "unused.py")


def test_a_folder_on_sys_path_counts_as_local():
    project("code")
    Path("code/late.py").rename("code/late.txt")
    write({"far/late.py": "FACTOR = 1\n"})
    write(
        {"code/my.py": f"import sys; sys.path.insert(0, {str(Path('far').resolve())!r})\n{LINEAR}"}
    )
    assert train_here(study("code/my.py:Net"))[0].complete
    assert not plan_study(study("code/my.py:Net")).pending()
    write({"far/late.py": "FACTOR = 2\n"})
    assert plan_study(study("code/my.py:Net")).pending()


def test_it_labels_new_graphs_after_a_move_and_not_after_an_edit():
    project("old")
    train_here(study("old/my.py:Net"))
    Path("old").rename("new")
    assert not plan_study(study("new/my.py:Net")).pending()
    train_here(study("new/my.py:Net"))
    reloaded = label_nodes(graph=toy_graph(), model="new/my.py:Net")
    np.testing.assert_allclose(reloaded.probabilities, label_nodes().probabilities, atol=1e-5)
    project("new", factor=4)
    with pytest.raises(TagrayError, match="Net has changed"):
        label_nodes(graph=toy_graph())


def test_namesakes_keep_their_own_helpers():
    project("a", factor=0)
    project("b", factor=3)
    results, _ = train_here(study("a/my.py:Net", "b/my.py:Net"))
    assert results.table["model"].tolist() == ["a/my.py:Net", "b/my.py:Net"]
    assert results.table["mean"][0] == 0 < results.table["mean"][1]


def test_a_worker_needs_no_copy_of_the_files():
    project("code")
    [trial] = plan_study(study("code/my.py:Net")).work.trials
    Path("code").rename("gone")
    worker = "import pickle, sys; t = pickle.load(sys.stdin.buffer); t.method.check(t.config, 3)"
    sent = cloudpickle.dumps(trial, pickle.HIGHEST_PROTOCOL)
    subprocess.run([sys.executable, "-c", worker], input=sent, check=True, env=os.environ)


def test_text_from_the_command_line_takes_the_defaults_type():
    project()
    grid = {"Net.scale": ["2", "0.5"], "bias": "false", "kind": ["7", "wide"]}
    trials = plan_study(study("my.py:Net", grid=grid)).work.trials
    found = [(t.config.scale, t.config.bias, t.config.kind) for t in trials]
    assert repr(found) == repr([(s, False, k) for k in (7, "wide") for s in (2, 0.5)])


def test_the_widths_go_by_name():
    write({"my.py": EXAMPLE.replace("out_channels, hidden=64", "hidden=64, out_channels=7")})
    [trial] = plan_study(study("my.py:SmoothGCN")).work.trials
    net = trial.method(trial.config, Sizes({"x": 5}, 3)).net
    assert (net.first.out_channels, net.second.out_channels) == (64, 3)


def test_lazy_layers_learn_on_the_real_graph():
    write(
        {"my.py": EXAMPLE.replace("GCNConv(in_channels, hidden", "GCNConv(-1, hidden, cached=True")}
    )
    results, _ = train_here(study("my.py:SmoothGCN", datasets=toy_graph(300), grid={"epochs": 30}))
    assert results.table["mean"][0] > 85


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("my.py", "from torch import nn", "import nothing", r"my.py, line 1: ModuleNotFoundError"),
        ("my.py", "class Net(nn.Module):", "class Net(", r"my.py, line \d+: SyntaxError"),
        ("parts/base.py", "tanh", "tanh\n1 / 0", r"base.py, line 2: ZeroDivisionError"),
        ("late.py", "FACTOR = 3", "raise SystemExit(1)", r"late.py, line 1: SystemExit"),
        ("my.py", "out_channels, bias)", "5, bias)", r"my.py, line 9: .*\[101, 3\].*\[101, 5\]"),
        ("my.py", "return late", "return x, late", r"my.py, line 9: .* returned a tuple"),
        (
            "my.py",
            "Linear(in_channels",
            "Linear(7",
            r"my.py, line 11: RuntimeError: (addmm: )?mat1",
        ),
        ("my.py", "x, edge_index):", "x):", r"my.py, line 9: TypeError"),
        (
            "my.py",
            "import late",
            "import late; w = self.linear.weight; w.data = w.data + 0",
            "in place",
        ),
        ("my.py", "scale=1", "scale", r"Net.scale has no default"),
        (
            "my.py",
            "class Net",
            "class Nett",
            r"Unknown nn.Module in my.py 'Net'. Did you mean Nett",
        ),
        ("my.py", "    def __init__", "    grid = {'scal': [1]}\n    def __init__", "mean scale"),
    ],
)
def test_a_mistake_is_reported_with_its_place_before_anything_runs(file, old, new, message):
    project()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    with pytest.raises(TagrayError, match=message):
        plan_study(study("my.py:Net"))
    assert not Path("results").exists()
