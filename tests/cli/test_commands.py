import ast
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    ROOT,
    frames,
    small_study,
    tagray,
    toy_graph,
    train_here,
    with_labels,
    write_folder,
)

from tagray import load_graph


def test_two_spreadsheets_become_predictions_by_the_docs_two_commands(encoder):
    truth = toy_graph()
    Path("my-graph").mkdir()
    for name, frame in zip(
        ("nodes", "edges"), frames(with_labels(truth, range(12), -1)), strict=True
    ):
        frame.to_excel(f"my-graph/{name}.xlsx", index=False)
    page = (ROOT / "docs" / "own-data.md").read_text()
    commands = re.search(r"```sh\n(.*?)\n```", page, re.DOTALL)[1].splitlines()
    *_, predicted = (tagray(*shlex.split(line)[1:]) for line in commands)
    assert len(commands) == 2
    assert "Held-out accuracy" in predicted.stdout
    table = pd.read_csv("labels.csv", keep_default_na=False)
    assert table.columns.tolist() == ["id", "label", "confidence", "given_label"]
    assert table["label"][:12].tolist() == list(truth.classes) * 4
    assert table["given_label"][11:13].tolist() == ["", "birds"]


def test_reading_a_store_needs_no_torch(lm):
    train_here(small_study("gcn", lm, seeds=[0, 1], ratios=[0.2, "all"]))
    report = "atexit.register(lambda: print({'torch', 'ray'} & set(sys.modules), file=sys.stderr))"
    program = f"import atexit, sys; {report}; import tagray.__main__"

    def printed(*args):
        done = subprocess.run(
            [sys.executable, "-c", program, *args], capture_output=True, text=True
        )
        assert (done.returncode, done.stderr.splitlines()[-1]) == (0, "set()"), done.stderr
        return done.stdout

    assert "predict" in printed("--help")
    assert "sheaformer" in printed("models")
    assert "ogbn-arxiv" in printed("datasets")
    assert "gcn on tfidf" in printed("report", "results")
    assert "<img" in printed("report", "results", "--format=html")
    assert "/#/experiments/1/runs" in printed("sync", "results")
    assert len(printed("predict", "results").splitlines()) == 91
    assert printed("splits", "results").startswith("dataset,seed,ratio,id,split\n")
    runs = pd.read_csv(io.StringIO(printed("runs", "results")))
    table = pd.read_csv(io.StringIO(printed("report", "results", "--format", "csv")))
    assert set(runs.columns) >= {
        *("run_id", "dataset", "model", "text_model", "seed", "ratio", "params", "status"),
        *("val_accuracy", "test_accuracy", "epochs", "seconds"),
    }
    assert table[["dataset", "model", "text_model", "ratio", "n"]].values.tolist() == [
        ["toy", "gcn", "tfidf", ratio, 2] for ratio in ("0.2", "all")
    ]
    by_ratio = 100 * runs.groupby("ratio")["test_accuracy"].agg(["mean", "std"]).to_numpy()
    assert table[["mean", "std"]].to_numpy() == pytest.approx(by_ratio)


def test_only_sweep_and_slurm_import_ray_or_mlflow():
    importers = set()
    for path in (ROOT / "tagray").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                if {name.split(".")[0] for name in names} & {"ray", "mlflow"}:
                    importers.add(path.parent.name)
    assert importers == {"sweep", "slurm"}


def test_a_mistake_has_no_traceback_and_a_dry_run_writes_nothing():
    refused = tagray("run", "--model", "gcnn", status=2)
    assert (refused.stdout, refused.stderr) == (
        "",
        "Error: Unknown method 'gcnn'. Did you mean gcn or gprgnn?\n",
    )
    planned = tagray(
        "run",
        "--model=gcn",
        "--tune",
        "--seeds=0,1",
        "--ratios=0.1,ALL",
        "--max-tokens=9",
        "--dry-run",
    )
    assert "24 runs, 0 stored, 24 to train" in planned.stderr
    assert "--max-tokens has no effect" in planned.stderr
    assert list(Path().iterdir()) == []


def test_dataset_statistics(lm):
    Path("nodes.csv").write_text(
        "id,text,label\na,wing egg nest beak,x\nb,egg,x\nc,,y\nd,oven,\ne,,\n"
    )
    Path("edges.csv").write_text("source,target\na,b\nb,a\nb,c\nc,d\n")
    lines = tagray("datasets", ".", "--lm", lm, "--max-tokens=2").stdout.splitlines()[2:]
    assert dict(re.split(r"\s{2,}", line.strip()) for line in lines) == {
        **{"nodes": "5", "labelled nodes": "3", "edges (undirected)": "3", "classes": "2"},
        **{"mean degree": "1.20", "isolated nodes": "1", "empty texts": "2"},
        "homophily": "0.50 (0.62 by chance)",
        "rare classes (under 10 nodes)": "y (1), x (2)",
        "mean tokens per node": "1.20 (tiny-llama)",
        "cut at 2 tokens": "20.0% of texts, 33.3% of tokens",
    }


def test_prepare_builds_the_stages_and_trains_nothing(empty_cache):
    arguments = ["run", "--model=mlp", "--dataset", write_folder(toy_graph(), Path("toy"))]
    assert "stages to build" in tagray(*arguments, "--prepare").stderr
    assert "stages to build" not in tagray(*arguments, "--dry-run").stderr
    assert not Path("results/runs").exists()


def test_the_docs_description():
    page = (ROOT / "docs" / "own-data.md").read_text()
    Path("dataset.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    papers = {"Paper ID": ["a", "b"], "Title": "T", "Abstract": "A", "Topic": ["cs.LG", "cs.CL"]}
    pd.DataFrame(papers).to_excel("library.xlsx", sheet_name="Papers")
    Path("citations.csv").write_text("citing,cited\na,b")
    graph = load_graph(".")
    assert (graph.name, graph.texts[0], graph.edges.tolist()) == ("papers", "T\nA", [[0, 1]])
    assert graph.class_names == ("machine learning", "computational linguistics")
