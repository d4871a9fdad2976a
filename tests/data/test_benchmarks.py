"""The .pt reader and the six benchmarks, on small files in the published formats."""

import gzip
import hashlib
import json
import sys
import threading
import types
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from tagray import TagrayError, load_graph
from tagray.data.benchmarks import BENCHMARKS, Source
from tagray.data.download import benchmark_folder

EDGE_INDEX = torch.tensor([[0, 1, 1], [1, 0, 2]])
Y, X = torch.tensor([1, 0, 1]), torch.arange(6.0).view(3, 2)
MASKS = dict(zip(["train_mask", "val_mask", "test_mask"], torch.eye(3).bool(), strict=True))
TEXTS = ["a", "b", "c"]


def data(**changes):
    return Data(**{"edge_index": EDGE_INDEX, "y": Y, "x": X, "raw_texts": TEXTS, **MASKS} | changes)


@pytest.mark.parametrize(
    "masks",
    [lambda m: m, lambda m: [m, m], lambda m: torch.stack([m, m], 1), lambda m: m.numpy()],
    ids=["flat", "list", "columns", "numpy"],
)
def test_pt_files_and_data_objects(masks):
    given = data(label_names=np.array(["no", "yes"]), **{k: masks(m) for k, m in MASKS.items()})
    torch.save(given, "as_data.pt")
    torch.save(given.to_dict(), "as_dict.pt")
    for graph in map(load_graph, [given, "as_data.pt", "as_dict.pt"]):
        assert (graph.texts, graph.classes, graph.labels.tolist()) == (
            TEXTS,
            ("no", "yes"),
            [1, 0, 1],
        )
        assert (graph.edges.tolist(), graph.features.tolist()) == ([[0, 1], [1, 2]], X.tolist())
        assert graph.own_splits[-1].tolist() == [1, 2, 3]


def test_a_description_names_a_pt_files_classes():
    torch.save(data(y=torch.tensor([2.0, torch.nan, 0])), "graph.pt")
    Path("dataset.yaml").write_text("graph: graph.pt\nclasses: [red, green, blue]")
    graph = load_graph(".")
    assert (graph.class_names, graph.labels.tolist()) == (("red", "green", "blue"), [2, -1, 0])


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("extra", [Payload(), np.array([Payload()]), np.array(["a"], dtype=object)])
def test_a_pickle_with_anything_else_is_refused(extra):
    torch.save(data(extra=extra), "graph.pt")
    with pytest.raises(TagrayError, match=r"graph\.pt is refused"):
        load_graph("graph.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"raw_texts": None}, "has no `raw_texts`"),
        ({"y": torch.eye(3)}, "one class for each of 3 texts"),
        ({"edge_index": EDGE_INDEX + 1}, "edge 2 names node 3"),
        ({"label_name": ["one"]}, "only 1 have names"),
        ({"x": X / 0}, "not finite"),
        ({"val_mask": MASKS["train_mask"]}, "more than one"),
    ],
)
def test_inconsistent_arrays(changes, message):
    with pytest.raises(TagrayError, match=message):
        load_graph(data(**changes))


def cora(path):
    torch.save(data(label_name=["Case_Based", "Theory"]), path / "cora.pt")
    return ["0", "1", "2"], "a", "Theory"


def citeseer(path):
    (path / "citeseer_texts.txt").write_text("p\na\x0cb\nAgents\nq\nb\nAI\n07\nc\nAgents")
    (path / "citeseer.cites").write_text("p\tq\nq\t07\nq\tghost\np\tp\n")
    return ["p", "q", "07"], "a\x0cb", "agents"


def wikics(path):
    train, val, test = (mask.tolist() for mask in MASKS.values())
    arrays = {"features": X.tolist(), "labels": Y.tolist(), "links": [[1], [0, 2], []]}
    arrays |= {"train_masks": [train] * 20, "val_masks": [[False] * 3] * 20}
    arrays |= {"stopping_masks": [val] * 20, "test_mask": test}
    nodes = [{"id": 10 + i, "title": "Web_page", "tokens": [t, "z"]} for i, t in enumerate(TEXTS)]
    (path / "data.json").write_text(json.dumps(arrays))
    (path / "metadata.json").write_text(
        json.dumps({"labels": {"0": "OS", "1": "Web"}, "nodes": nodes})
    )
    return ["10", "11", "12"], "Web page\na z", "Web"


def ogbn_arxiv(path):
    tables = {"raw/edge": "0,1\n1,2", "raw/node-label": "1\n0\n1", "raw/node-feat": "0,1\n2,3\n4,5"}
    tables |= {f"split/time/{name}": str(i) for i, name in enumerate(["train", "valid", "test"])}
    tables["mapping/nodeidx2paperid"] = "node idx,paper id\n0,90\n1,80\n2,70"
    with zipfile.ZipFile(path / "arxiv.zip", "w") as archive:
        for name, text in tables.items():
            archive.writestr(f"arxiv/{name}.csv.gz", gzip.compress(text.encode()))
    rows = 'titleabs.tsv\0\x0070\tc\tz\n5\tunused\tz\n90\t"a\tz\n80\tb\tz\n\0\0'
    (path / "titleabs.tsv.gz").write_bytes(gzip.compress(rows.encode()))
    return ["90", "80", "70"], '"a\nz', "Multimedia"


def arxiv_2023(path):
    torch.save(Data(x=X, edge_index=EDGE_INDEX, y=Y[:, None]), path / "graph.pt")
    (path / "paper_info.csv").write_text('url,title,abstract\nu,NA,"x, y"\nv,b,z\nw,c,z\n')
    return ["0", "1", "2"], "NA\nx, y", "Multimedia"


def ogbn_products(path):
    def instance(module, name, **attributes):
        kind = type(name, (), {"__module__": module})
        sys.modules[module] = types.SimpleNamespace(**{name: kind})
        value = kind()
        vars(value).update(attributes)
        return value

    sys.modules["torch_sparse"] = types.SimpleNamespace()
    rows = {"_row": None, "_rowptr": torch.tensor([0, 1, 3, 3]), "_col": EDGE_INDEX[1]}
    storage = instance("torch_sparse.storage", "SparseStorage", **rows)
    adj_t = instance("torch_sparse.tensor", "SparseTensor", storage=storage)
    torch.save(Data(x=X, y=Y[:, None], adj_t=adj_t, **MASKS), path / "ogbn-products_subset.pt")
    for module in ("torch_sparse", "torch_sparse.storage", "torch_sparse.tensor"):
        del sys.modules[module]
    (path / "ogbn-products_subset.csv").write_text(
        "uid,nid,title,content\n01,5,,a\nB2,6,b,\nB3,7,c,z\n"
    )
    return ["01", "B2", "B3"], "a", "Health & Personal Care"


@pytest.fixture
def publish(tmp_path, monkeypatch, empty_cache):
    """Builds a benchmark's files, serves them on loopback, and points the benchmark at them."""
    (site := tmp_path / "site").mkdir()
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def published(name):
        expected = globals()[name.replace("-", "_")](site)
        sources = [
            Source(
                f"http://127.0.0.1:{server.server_port}/{source.file_name}",
                source.sha256
                and hashlib.sha256((site / source.file_name).read_bytes()).hexdigest(),
            )
            for source in BENCHMARKS[name].sources
        ]
        monkeypatch.setitem(
            BENCHMARKS, name, BENCHMARKS[name]._replace(sources=sources, num_nodes=3)
        )
        return expected

    yield published
    server.shutdown()


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmarks_download_once(name, publish):
    ids, first_text, first_class = publish(name)
    graph = load_graph(name)
    assert (graph.ids, graph.texts[0], graph.labels.tolist()) == (ids, first_text, [1, 0, 1])
    assert (graph.class_names or graph.classes)[1] == first_class
    assert graph.edges.tolist() == [[0, 1], [1, 2]]
    assert graph.default_split == ("own" if name.startswith("ogbn") else "random")
    if name != "citeseer":
        assert graph.features.tolist() == X.tolist()
    if name not in ("citeseer", "arxiv-2023"):
        assert graph.own_splits[-1].tolist() == [1, 2, 3]
    Path("site").rename("gone")
    assert load_graph(name).key == graph.key


def test_a_failed_download_says_where_to_put_the_file(publish):
    publish("cora")
    Path("site/cora.pt").rename("mine.pt")
    with pytest.raises(TagrayError, match=f"put it at {benchmark_folder('cora') / 'cora.pt'}"):
        load_graph("cora")
    Path("mine.pt").rename(benchmark_folder("cora") / "cora.pt")
    assert load_graph("cora").texts == TEXTS


def test_wrong_bytes_are_refused_and_a_users_file_is_left_alone(publish):
    publish("citeseer")
    Path("site/citeseer.cites").write_text("p\tq\n")
    with pytest.raises(TagrayError, match="Could not download"):
        load_graph("citeseer")
    mine = benchmark_folder("citeseer") / "citeseer.cites"
    assert not mine.exists()
    mine.write_text("p\t07\n")
    with pytest.raises(TagrayError, match="published checksum"):
        load_graph("citeseer")
    assert mine.read_text() == "p\t07\n"


def test_a_wrong_number_of_nodes_is_refused(empty_cache):
    benchmark_folder("cora").mkdir(parents=True)
    cora(benchmark_folder("cora"))
    with pytest.raises(TagrayError, match="3 nodes, but cora has 2,708"):
        load_graph("cora")
