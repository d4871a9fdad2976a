"""Whatever is read gives a valid result or a TagrayError. Set TAGRAY_FUZZ for more examples."""

import gzip
import io
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import frames, toy_graph, write_folder
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tagray import Study, TagrayError, limits, load_graph
from tagray.sweep.axes import parse_axes
from tagray.sweep.plan import plan_study

fuzz = settings(max_examples=int(os.environ.get("TAGRAY_FUZZ", 40)))
GRAPH = toy_graph(12)
YAML = (
    "name: a\nnode: paper\nnodes: {id: id, text: [text]}\nedges: edges.csv\nclasses:\n  birds: b\n"
)
YAML += "  boats: {name: c, description: d}\n  bread: e\n"
SYNTAX = [
    *(bytes([byte]) for byte in b'",;\t|\n\r\0\xff{}[]:-&*!1'),
    b"\xef\xbb\xbf",
    b"null",
    b"1e999",
]
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.sampled_from([0, 1, 4, 10**6]),
        st.sampled_from(SYNTAX) | st.binary(max_size=4),
    ),
    min_size=1,
    max_size=4,
)


@cache
def samples():
    def saved(write):
        write(buffer := io.BytesIO())
        return buffer.getvalue()

    nodes, edges = frames(GRAPH)
    arrays = {"edge_index": torch.tensor(GRAPH.edges.T), "y": torch.tensor(GRAPH.labels)}
    return {
        "nodes.csv": nodes.to_csv(index=False).encode(),
        "nodes.tsv": nodes.to_csv(index=False, sep="\t").encode("utf-16"),
        "nodes.csv.gz": gzip.compress(nodes.to_csv(index=False).encode(), mtime=0),
        "nodes.jsonl": nodes.to_json(orient="records", lines=True).encode(),
        "nodes.parquet": saved(nodes.to_parquet),
        "nodes.xlsx": saved(lambda file: nodes.to_excel(file, index=False)),
        "edges.csv": edges.to_csv(index=False).encode(),
        "dataset.yaml": YAML.encode(),
        "graph.pt": saved(lambda file: torch.save({"raw_texts": GRAPH.texts, **arrays}, file)),
    }


@pytest.mark.parametrize("name", samples())
@fuzz
@given(EDITS)
@example([(0.625, 1, b"1")])  # In Parquet, this hits pandas' metadata.
def test_damaged_files(name, edits):
    content = samples()[name]
    for share, removed, inserted in edits:
        place = int(share * len(content))
        content = content[:place] + inserted + content[place + removed :]
    with tempfile.TemporaryDirectory() as scratch, suppress(TagrayError):
        folder = write_folder(GRAPH, Path(scratch))
        if name.startswith("nodes"):
            (folder / "nodes.csv").unlink()
        (folder / name).write_bytes(content)
        graph = load_graph(folder / name if name == "graph.pt" else folder)
        assert len({*graph.ids}) == len(graph.texts) == len(graph.labels)
        assert graph.labels.max(initial=-1) < len(graph.classes)
        assert ((graph.edges >= 0) & (graph.edges < graph.num_nodes)).all()
        assert graph.key


PIECES = ["lr", "hidden", "norm", "gcn.", "=", "=", ",", '"', " ", "(", ")", "\n", "\r", "\0", "-"]
PIECES += [
    "uniform(",
    "loguniform(",
    "qrandint(",
    "randn(",
    "0",
    "1",
    "0.5",
    "1e999",
    "nan",
    "none",
]


@fuzz
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "lr=", "hidden=", "norm="]),
            st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=7).map("".join),
        ).map("".join),
        min_size=1,
        max_size=2,
    )
)
def test_any_set_option(options):
    with suppress(TagrayError):
        study = Study(models="gcn", datasets=GRAPH, seeds=0, grid=parse_axes(options), samples=3)
        assert all(0 < trial.config.lr < np.inf for trial in plan_study(study).work.trials)


@fuzz
@given(st.lists(st.text(st.characters(exclude_characters="\n\r\0"), min_size=1), min_size=1))
def test_quoted_values_come_back(values):
    values = [value.strip() for value in values if value.strip().lower() not in ("", "none")] or [
        "x"
    ]
    listed = ",".join('"' + value.replace('"', '""') + '"' for value in values)
    assert parse_axes([f"prompt={listed}"]) == {"prompt": values}


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_NODES", 11, "nodes.csv has 12 nodes, and the limit is 11"),
        ("MAX_EDGES", 3, r"edges.csv has \d+ edges, and the limit is 3"),
        ("MAX_CLASSES", 2, "nodes.csv has 3 classes, and the limit is 2"),
        ("MAX_TEXT_CHARS", 20, r"The text of node 'n\d+' has \d+ characters"),
        ("MAX_FILE_BYTES", 100, "nodes.csv has .* bytes or more"),
    ],
)
def test_each_limit_is_refused_by_name(limit, value, message, monkeypatch):
    folder = write_folder(GRAPH, Path("toy"))
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(TagrayError, match=message):
        load_graph(folder)


def test_ids_taken_for_labels_are_refused():
    ids = np.arange(limits.MAX_CLASSES + 1).astype(str)
    with pytest.raises(TagrayError, match="Check that the labels are the right column"):
        load_graph(pd.DataFrame({"id": ids, "text": "a", "label": ids}))
    with pytest.raises(TagrayError, match="10,001 classes"):
        replace(GRAPH, classes=tuple(ids))
