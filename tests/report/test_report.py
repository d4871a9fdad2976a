import io
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import invented, needs, toy_graph
from markdown_it import MarkdownIt
from scipy import stats
from sklearn.metrics import recall_score
from typer.testing import CliRunner

from tagray import Study, TagrayError
from tagray.cli import app
from tagray.report.analysis import Analysis
from tagray.report.plots import plots

HOSTILE = ("=1+1", "<script>alert(1)</script>", r"[a_b] 5% & $x^{2$ #1 \input{x} | é ~ --")
SHARES = {"gcn": 0.9, "gat": 0.88, "mlp": 0.5}


def report(*options):
    done = CliRunner().invoke(app, ["report", *options], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def csv_of(*options):
    return pd.read_csv(io.StringIO(report("--format=csv", *options)))


def three_methods(*graphs, missing=lambda run: False, **fields):
    def accuracy(run):
        noise = np.random.RandomState([run.seed, len(run.model), ord(run.model[1])]).randint(-2, 3)
        return missing(run) or SHARES[run.model] + noise / 60 - run.params["lr"]

    fields = {"seeds": range(5), "ratios": [0.3, 0.6], "grid": {"lr": 1e-9}} | fields
    study = Study(models=list(SHARES), datasets=graphs or toy_graph(300), **fields)
    return invented(study, lambda run: None if missing(run) == "missing" else accuracy(run))


def hostile_study():
    graphs = [replace(toy_graph(300), name=name, classes=HOSTILE) for name in HOSTILE[::2]]
    graphs.append(replace(toy_graph(200), name=HOSTILE[1], classes=HOSTILE))
    return three_methods(*graphs, seeds=[0, 1], missing=lambda r: r.model == "mlp" and "failed")


class Texts(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_table_is_grouped_and_marks_the_best_the_second_and_ties():
    results = three_methods()
    lines = report("--format=markdown").splitlines()
    assert lines[2] == "| Group | Method | 0.3 | 0.6 |"
    cell = results.table.iloc[1]
    assert lines[5].startswith("| GNN | gcn on tfidf |")
    assert lines[5].endswith(f"| **{cell['mean']:.2f} ± {cell['std']:.2f}** |")
    assert re.fullmatch(r"\|  \| gat on tfidf( \| <u>† [\d. ±]+</u>){2} \|", lines[6])
    assert re.fullmatch(r"\| text only \| mlp on tfidf( \| [\d. ±]+){2} \|", lines[4])
    for fact in (
        "5 seeds",
        "random 60/20/20",
        "on validation nodes",
        "resampled t-test",
        "Holm",
    ):
        assert fact in lines[-1]


def test_comparisons_pair_the_seeds_and_correct_over_all_pairs():
    scores = three_methods().runs.query("ratio == 0.3").pivot(index="seed", columns="model")
    pairs = csv_of("--part=comparisons").query("ratio == 0.3")
    assert (pairs["better"] + pairs["worse"]).str.replace(" on tfidf", " ").tolist() == [
        *("gcn gat ", "gcn mlp ", "gat mlp ")
    ]
    gain = 100 * (scores["test_accuracy", "gcn"] - scores["test_accuracy", "mlp"])
    spread = stats.t(4, gain.mean(), gain.std() * (1 / 5 + 60 / 90) ** 0.5)
    pair = pairs.iloc[1]
    assert (pair["low"], pair["high"]) == pytest.approx(spread.interval(0.95))
    assert pair["p"] == pytest.approx(2 * spread.cdf(0))
    assert pairs["p_holm"].min() == pytest.approx(3 * pairs["p"].min())


@pytest.mark.parametrize("metric", ["accuracy", "macro-f1"])
def test_a_fixed_split_gets_the_bootstrap(metric):
    runs = three_methods(split="fixed").runs
    assert "paired bootstrap over test nodes and seeds" in report()
    cells = csv_of(f"--metric={metric}").query("ratio == 0.6").set_index("model")
    assert cells["tied_with_best"].to_dict() == {"mlp": False, "gcn": False, "gat": True}
    expected = runs.query("ratio == 0.6").groupby("model")[f"test_{metric.replace('-', '_')}"]
    assert cells["mean"].to_dict() == pytest.approx((100 * expected.mean()).to_dict())


def test_the_papers_layouts_and_published_figures():
    three_methods(replace(toy_graph(300), name="cora"), replace(toy_graph(200), name="wikics"))
    by_dataset = report("--format=markdown", "--layout=datasets", "--published")
    assert by_dataset.count("| Group | Method | cora | wikics |") == 2
    assert by_dataset.count("gcn, thesis | 86.34 | 81.35 |") == 1
    assert "| gat, SheaFormer paper | 85.73 | 78.21 |" in by_dataset
    assert "| published |" in by_dataset
    assert "| gcn on tfidf (ratio 0.3) |" in report("--format=markdown", "--layout=long")
    assert "86.34,81.35" in report("--format=csv", "--published", "--layout=datasets")
    assert "published" not in report("--published", "--metric=macro-f1")


def test_costs_settings_and_recall():
    results = three_methods(grid={"lr": [0.1, 1e-9]}, seeds=[0], ratios=[0.6])
    [costs, *_] = csv_of("--part=costs").to_dict("records")
    assert costs == {
        **{"dataset": "toy", "ratio": 0.6, "method": "gcn on tfidf", "device": "H100"},
        **{"training_seconds": 2.1, "stack_size": 5, "tuning_seconds": 6, "lm_seconds": 120},
        **{"peak_memory_mb": 2048, "trainable_parameters": 1234, "inference_ms_per_node": 3},
    }
    printed = report("--part=all")
    assert "2.1‡" in printed
    assert "‡ Trained in a stack" in printed
    assert re.search(r"gcn on tfidf +0.6 +lr=1e-09 \(1\) +2 +4", printed)
    assert "fewer than two seeds" in printed

    outputs = results.store.outputs(results.winners["run_id"].iloc[0])
    labels, predicted = toy_graph(300).labels, outputs["probabilities"].argmax(1)
    expected = 100 * recall_score(labels[outputs["test"]], predicted[outputs["test"]], average=None)
    assert csv_of("--part=recall")["recall"][:3].tolist() == pytest.approx(expected)
    with pytest.raises(TagrayError, match="holds one table"):
        report("--format=csv", "--part=all")


def test_an_ablated_axis_and_a_row_that_lacks_the_largest_ratio():
    grid = {"lr": [0.1, 1e-9], "hidden": [8, 16]}

    def missing(run):
        return (run.model, run.ratio) == ("gat", 0.6) and "failed"

    results = three_methods(grid=grid, ablate={"gcn.lr": 0.1}, seeds=[0], missing=missing)
    assert "2 settings for gcn on tfidf lr=0.1" in report()
    assert re.search(r"costs at ratio 0.3\n.*\n.*\ngat on tfidf", report("--part=costs"))
    figures = {plot.name: plot.figure for plot in plots(Analysis(results, "accuracy"))}
    assert [len(figures[name].legends[0].texts) for name in ("ratios", "cost")] == [4, 3]
    assert len(figures["grid"].axes) == 2


def test_a_partial_study_reports_what_it_has_and_what_it_lacks():
    gone = {("mlp", 0): "failed", ("mlp", 1): "missing"}
    three_methods(missing=lambda r: "missing" if r.model == "gat" else gone.get((r.model, r.seed)))
    for printed in (report(), " ".join(Texts(report("--format=html")).texts)):
        for fact in ("(n=3)*", "– (n=0)*", "2 failed and 12 missing", "10 runs missing"):
            assert fact in printed
        assert re.search("2 runs failed +Diverged <b>", printed)
    assert csv_of("--part=comparisons")["n"].tolist() == [3, 3]


@pytest.mark.parametrize("format", ["table", "markdown", "latex", "html"])
def test_a_study_with_no_runs_yet(format):
    three_methods(missing=lambda run: "missing")
    assert "30 missing" in report(f"--format={format}", "--part=all", "--plots=plots")


def test_users_text_stays_text_in_html_markdown_and_csv():
    hostile_study()
    report("--output=report.html")
    rendered = MarkdownIt().enable("table").render(report("--format=markdown", "--part=all"))
    for page in (Texts(Path("report.html").read_text()), Texts(rendered)):
        assert not page.tags & {"script", "b", "em", "link"}
        assert set(HOSTILE) < set(page.texts)
        assert all(link.startswith(("#", "data:")) for link in page.links)
    recall = csv_of("--part=recall")
    assert recall[["dataset", "class"]].iloc[0].tolist() == ["'=1+1", "'=1+1"]


def test_plots_show_the_tables_figures_and_are_written_in_both_formats():
    grid = {"batch_size": [8, 16], "lr": [0.1, 1e-9]}
    results = three_methods(replace(toy_graph(300), name="../$a_b"), grid=grid, seeds=[0, 1])
    figures = {plot.name: plot.figure for plot in plots(Analysis(results, "accuracy"))}
    assert figures["ratios"].axes[0].lines[0].get_ydata().tolist() == [*results.table["mean"][:2]]
    runs = results.runs.query("model == 'gcn' and ratio == 0.6")
    expected = 100 * runs.groupby("tuned", sort=False)["val_accuracy"].mean().to_numpy()
    np.testing.assert_allclose(figures["grid"].axes[0].images[0].get_array().T.ravel(), expected)
    np.testing.assert_allclose(figures["confusion"].axes[0].images[0].get_array().sum(1), 100)

    report("--plots=plots")
    for kind, start in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        for name in ("ratios", "grid", "curves", "cost", "confusion"):
            assert Path(f"plots/a_b-{name}.{kind}").read_bytes().startswith(start)


@pytest.mark.slow
def test_the_latex_compiles_and_users_text_stays_text():
    needs(shutil.which("pdflatex") and shutil.which("pdftotext"), "pdflatex and pdftotext")
    hostile_study()
    report("--part=all", "--layout=datasets", "--output=tables.tex")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{tables}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], text=True)
    for kept in (*HOSTILE[:2], "5% & $x", r"#1 \input{x} |", "±"):
        assert kept in text
