"""Files as people save them give the clean file's graph, or an error that names the place."""

import csv
import io
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tagray import TagrayError, load_graph

NODES = [
    ["id", "text", "label"],
    ["1412.6980", 'Adam, a "method"; for\noptimisation', "Theory"],
    ["007", "Café naïve – £5", "Études"],
    ["NA", "", "Theory"],
    ["7", "null", ""],
]
EDGES = [
    ["source", "target"],
    ["007", "1412.6980"],
    ["1412.6980", "007"],
    ["NA", "NA"],
    ["007", "NA"],
]
NO_EDGES = EDGES[:1]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def frame(rows):
    return pd.DataFrame(rows[1:], columns=rows[0])


def load(nodes=NODES, edges=EDGES, description=None):
    for name, rows in (("nodes", nodes), ("edges", edges)):
        if rows is not None:
            Path(f"{name}.csv").write_text(rows if isinstance(rows, str) else as_csv(rows))
    if description:
        Path("dataset.yaml").write_text(description)
    return load_graph(".")


def assert_is_the_graph(graph):
    assert graph.ids == ["1412.6980", "007", "NA", "7"]
    assert graph.texts == [row[1] for row in NODES[1:]]
    assert (graph.classes, graph.labels.tolist()) == (("Theory", "Études"), [0, 1, 0, -1])
    assert graph.edges.tolist() == [[0, 1], [1, 2]]


SAVED = {
    "clean": lambda rows: as_csv(rows).encode(),
    "semicolons": lambda rows: as_csv(rows, delimiter=";").encode(),
    "tabs": lambda rows: as_csv(rows, delimiter="\t").encode(),
    "excel's hint": lambda rows: ("sep=;\n" + as_csv(rows, delimiter=";")).encode(),
    "bom": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf-16": lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
    "windows": lambda rows: as_csv(rows).replace("\n", "\r\n").encode("cp1252"),
    "header case": lambda rows: as_csv([[f" {n.upper()} " for n in rows[0]], *rows[1:]]).encode(),
    "blank rows": lambda rows: as_csv([[], rows[0], ["", ""], *rows[1:], [], [" "]]).encode(),
    "title": lambda rows: ("Export, 2026; id\n\n" + as_csv(rows, delimiter=";")).encode(),
    "trimmed": lambda rows: as_csv(rows).replace(",\n", "\n").encode(),
    "spare columns": lambda rows: as_csv([["", *row[::-1], ""] for row in rows]).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_saved_text_files(way):
    Path("nodes.csv").write_bytes(SAVED[way](NODES))
    Path("edges.csv").write_bytes(SAVED[way](EDGES))
    assert_is_the_graph(load_graph("."))


WRITERS = {
    ".tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    **dict.fromkeys([".CSV", ".csv.gz", ".csv.bz2", ".csv.xz", ".csv.zip"], pd.DataFrame.to_csv),
    ".jsonl.gz": lambda table, path: table.to_json(path, orient="records", lines=True),
    ".parquet": lambda table, path: table.set_index(table.columns[0]).to_parquet(path),
    ".xlsx": lambda table, path: table.to_excel(path, startrow=2, startcol=1, index=False),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_formats(ending):
    WRITERS[ending](frame(NODES), f"Nodes{ending}")
    WRITERS[ending](frame(EDGES), f"edges{ending}")
    assert_is_the_graph(load_graph("."))


def test_one_workbook_may_hold_both_tables():
    with pd.ExcelWriter("book.xlsx") as book:
        for name, rows in (("Notes", [["About"], ["x"]]), ("Links", EDGES), ("Papers", NODES)):
            frame(rows).to_excel(book, sheet_name=name, index=False)
    assert_is_the_graph(
        load(None, None, "nodes: book.xlsx\nedges: {file: book.xlsx, sheet: Links}")
    )


def test_frames_and_networkx():
    assert_is_the_graph(load_graph(frame(NODES).set_index("id"), frame(EDGES)))
    assert_is_the_graph(load_graph((frame(NODES).replace("", np.nan), frame(EDGES))))
    graph = networkx.MultiDiGraph()
    graph.add_nodes_from(
        (id_, {"body": text, "label": label or None}) for id_, text, label in NODES[1:]
    )
    graph.add_edges_from(map(tuple, EDGES[1:]))
    assert_is_the_graph(load_graph(graph, nodes={"text": "body"}))


def test_typed_cells_keep_their_spelling():
    big = 2**53 + 1
    Path("nodes.jsonl").write_text(
        f'{{"id": 1412.6980, "text": "a", "label": 1}}\n\n{{"id": {big}, "text": "b"}}\n'
    )
    pd.DataFrame({"source": ["1412.6980", None], "target": pd.array([big, None])}).to_parquet(
        "edges.parquet"
    )
    graph = load_graph(".")
    assert (graph.ids, graph.edges.tolist()) == (["1412.6980", str(big)], [[0, 1]])
    with_gap = pd.DataFrame({"id": [1, 2], "text": "x", "label": [3, np.nan]})
    assert load_graph(with_gap).classes == ("3",)


def test_description_names_columns_and_classes():
    nodes = [["Paper ID", "Title", "Abstract", "Topic", "Set"], ["a", "T", "A", "007", "Valid"]]
    nodes += [["b", "U", "", "NO", "train"], ["c", "", "", "no", ""]]
    edges = [
        ["from", "to", "why"],
        ["b", "a", "extends"],
        ["a", "b", "is extended"],
        ["b", "c", ""],
    ]
    graph = load(
        nodes,
        edges,
        """
        name: papers
        node: paper
        edge: cites
        nodes: {id: paper_id, text: [title, abstract], label: topic, split: set}
        edges: {source: from, target: to, text: why}
        classes:
          no: nothing
          007: {name: spies, description: Licensed}
          unused:
        """,
    )
    assert (graph.name, graph.node_kind, graph.edge_kind) == ("papers", "paper", "cites")
    assert graph.texts == ["T\nA", "U", ""]
    assert (graph.classes, graph.labels.tolist()) == (("no", "007", "unused"), [1, 0, 0])
    assert graph.class_names == ("nothing", "spies", "unused")
    assert graph.class_descriptions == ("", "Licensed", "")
    assert graph.edge_texts == ["extends\nis extended", ""]
    assert (graph.default_split, graph.own_splits.tolist()) == ("own", [[2, 1, 0]])


def test_invisible_differences_make_no_new_class():
    labels = ["É b", "E\u0301\u00a0b", "É  b"]
    assert load_graph(pd.DataFrame({"id": [1, 2, 3], "text": "", "label": labels})).classes == (
        "É b",
    )


def test_quote_marks_in_a_plain_tsv_are_text():
    texts = ['"He said', '"Attention" is all', 'a 15"']
    lines = [f"{number}\t{text}\ta" for number, text in enumerate([*texts, '"say ""hi"""'])]
    assert load("\n".join(["id\ttext\tlabel", *lines]), NO_EDGES).texts == [*texts, 'say "hi"']


def test_half_an_emoji():
    Path("nodes.jsonl").write_text('{"id": 1, "text": "cut \\ud83d", "label": "a"}')
    assert load(None, NO_EDGES).texts == ["cut ?"]


def test_a_named_encoding():
    Path("nodes.csv").write_bytes("id,text,label\n1,Łódź,a\n".encode("cp1250"))
    assert load(None, None, "nodes: {encoding: cp1250}\nedges: none").texts == ["Łódź"]


def test_a_header_alone_means_no_edges():
    assert load(edges=NO_EDGES).edges.shape == (0, 2)


@pytest.mark.parametrize("name", ["edges.csv", "edges.tsv", "edges.jsonl"])
@pytest.mark.parametrize("content", ["", "\n"])
def test_a_failed_export_is_not_a_graph_without_edges(name, content):
    Path(name).write_text(content)
    with pytest.raises(TagrayError, match=f"{name} is empty.*edges: none"):
        load(edges=None)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"nodes": [*NODES, [], ["007", "x", ""]]},
            r"nodes.csv, row 7: duplicate id '007'.* row 3",
        ),
        ({"nodes": [*NODES, ["", "x", ""]]}, r"nodes.csv, row 6: the id cell is empty"),
        ({"nodes": [*NODES, ["8", "x", "theory"]]}, r"row 6: .*'theory' and 'Theory' may be one"),
        ({"nodes": [*NODES, ["8", "x", "Theory."]]}, r"row 6: .*may be one class"),
        ({"nodes": [*NODES, ["8", "x", "y", "z"]]}, r"row 6: more cells than the header's 3"),
        ({"nodes": 'id,text,label\n1,"open,a\n2,b,c\n'}, r"nodes.csv, row 2: .* quote"),
        ({"nodes": "id,text,label,split\n1,a,b,tarin\n"}, r"row 2: the split 'tarin'"),
        ({"nodes": "Title\nid,body,label\n1,a,b\n"}, r"nodes.csv, row 2: no column 'text'.*'body'"),
        ({"nodes": "id,text\n1,a\n"}, r"nodes.csv, row 1: no column 'label'"),
        ({"nodes": "id,text,label,Label\n1,a,b,c\n"}, r"2 columns named 'label'"),
        ({"nodes": "id,text,label\n1,half a\nline more,b\n"}, r"row 3: fewer cells.*'line more'"),
        ({"nodes": "id,text,label\n0,x,b\n1,half\nmore,b\n"}, r"row 4: fewer cells.*'more'"),
        ({"nodes": "id,text,label\n"}, r"holds no nodes"),
        ({"edges": [*EDGES, ["7", "1412.698"]]}, r"edges.csv, row 6: the target '1412.698' is not"),
        ({"edges": EDGES[1:]}, r"edges.csv, row 1: no column 'source'"),
        ({"edges": None}, r"no edges table.*edges: none"),
        ({"description": "nodes: {txet: body}"}, r"dataset.yaml, nodes: .*Did you mean text"),
        ({"description": "nodes: {split: fold}"}, r"no column 'fold'"),
        ({"description": "nodes: lost.csv"}, r"Cannot read .*lost.csv"),
        ({"description": "classes: {Theory: t}"}, r"row 3: the label 'Études' is not among"),
        ({"description": "nodes: [a"}, r"not valid YAML"),
    ],
)
def test_errors_name_the_place(files, message):
    with pytest.raises(TagrayError, match=message):
        load(**files)


@pytest.mark.parametrize("name", ["nodes.csv.gz", "nodes.xlsx", "nodes.parquet", "nodes.jsonl"])
def test_damaged_files(name):
    Path(name).write_bytes(b"id,text,label\n")
    with pytest.raises(TagrayError, match=name):
        load(nodes=None)


CELLS = st.text(st.sampled_from("ab,;|\t\"' \n=é日"), max_size=12).map(str.strip)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(CELLS.filter(bool), CELLS, min_size=1), st.sampled_from(",;\t|"))
def test_any_cells_survive(texts, separator):
    # With both tabs and line breaks in a cell, a TSV can also be read as one without quoting.
    assume(separator != "\t" or "\t" not in "".join([*texts, *texts.values()]))
    rows = [NODES[0], *([id_, text, "x"] for id_, text in texts.items())]
    graph = load(as_csv(rows, delimiter=separator), NO_EDGES)
    assert dict(zip(graph.ids, graph.texts, strict=True)) == texts
