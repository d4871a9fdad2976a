"""A graph from a table of nodes and a table of edges, with every cell checked."""

from collections.abc import Sequence
from unicodedata import normalize

import numpy as np
import pandas as pd

from tagray.data.description import Description, EdgeTable, NodeTable
from tagray.data.graph import (
    NO_PART,
    TEST,
    TRAIN,
    UNLABELLED,
    VAL,
    TextGraph,
    check_size,
    undirected,
)
from tagray.data.tables import Table
from tagray.errors import TagrayError

_PARTS = {
    "": NO_PART,
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], VAL),
    **dict.fromkeys(["test", "testing"], TEST),
}


def graph_from_tables(
    name: str, nodes: Table, edges: Table | None, description: Description, need_labels: bool
) -> TextGraph:
    check_size(nodes.place, nodes=len(nodes.cells))
    cells = _node_cells(nodes, description.nodes, need_labels)
    ids = pd.Index(cells["id"], dtype=object)
    labels, classes = _labels(nodes, cells["label"], description)
    own_splits = _own_splits(nodes, cells["split"])
    pairs, edge_texts = np.empty((0, 2), dtype=np.int64), None
    if edges is not None:
        pairs, edge_texts = _edges(edges, description.edges, ids, nodes.place)
    graph = TextGraph(
        name=name,
        ids=ids.tolist(),
        texts=cells["text"].tolist(),
        labels=labels,
        classes=classes,
        edges=pairs,
        edge_texts=edge_texts,
        own_splits=own_splits,
        default_split="random" if own_splits is None else "own",
    )
    return description.describe(graph)


def _node_cells(table: Table, columns: NodeTable, need_labels: bool) -> pd.DataFrame:
    def optional(field: str) -> pd.Series | str:
        name = getattr(columns, field)
        return table[name] if name in table or field in columns.model_fields_set else ""

    cells = _filled_rows(
        id=table[columns.id],
        text=_joined(table, columns.text),
        label=table[columns.label] if need_labels or columns.label in table else "",
        split=optional("split"),
    )
    ids = cells["id"]
    if cells.empty:
        raise TagrayError(f"{table.place} holds no nodes.")
    if (empty := ids == "").any():
        raise table.error(empty.idxmax(), f"the {columns.id} cell is empty. Each node needs one.")
    if (repeated := ids.duplicated()).any():
        row = repeated.idxmax()
        first = (ids == ids[row]).idxmax()
        raise table.error(row, f"duplicate id {ids[row]!r}, also in row {first}. Ids must differ.")
    return cells


def _labels(
    table: Table, cells: pd.Series, description: Description
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels that look alike are ambiguous, unless the description lists the classes."""
    listed = {_look(label): label for label in description.classes}
    spelling: dict[str, str] = {}
    seen: dict[str, str] = {}
    distinct = cells[cells != ""].drop_duplicates()
    check_size(table.place, classes=len(distinct))
    for row, cell in distinct.items():
        label = " ".join(normalize("NFC", cell).split())  # Differences that nobody can see.
        look = _look(label)
        if listed and look not in listed:
            raise table.error(row, f"the label {label!r} is not among `classes` in dataset.yaml.")
        if not listed and seen.setdefault(look, label) != label:
            raise table.error(
                row,
                f"the labels {label!r} and {seen[look]!r} may be one class. Spell them alike, or "
                "list the classes under `classes` in dataset.yaml.",
            )
        spelling[cell] = label if label in description.classes else listed.get(look, label)
    classes = tuple(sorted(set(spelling.values())))
    position = {label: number for number, label in enumerate(classes)}
    numbers = {"": UNLABELLED} | {label: position[name] for label, name in spelling.items()}
    return cells.map(numbers).to_numpy(dtype=np.int64), classes


def _look(label: str) -> str:
    return " ".join(normalize("NFKC", label).casefold().split()).rstrip(".")


def _own_splits(table: Table, cells: pd.Series) -> np.ndarray | None:
    parts = cells.str.casefold().map(_PARTS)
    if (wrong := parts.isna()).any():
        row = wrong.idxmax()
        raise table.error(row, f"the split {cells[row]!r} is not train, val, test or empty.")
    return parts.to_numpy(dtype=np.int8)[None] if parts.any() else None


def _edges(
    table: Table, columns: EdgeTable, ids: pd.Index, nodes_place: str
) -> tuple[np.ndarray, list[str] | None]:
    check_size(table.place, edges=len(table.cells))
    has_text = "text" in columns.model_fields_set or "text" in table
    cells = _filled_rows(
        source=table[columns.source],
        target=table[columns.target],
        text=_joined(table, columns.text) if has_text else "",
    )
    pairs = np.stack([ids.get_indexer(cells[end]) for end in ("source", "target")], axis=1)
    if len(wrong := np.argwhere(pairs < 0)):
        place, end = wrong[0]
        raise table.error(
            cells.index[place],
            f"the {cells.columns[end]} {cells.iat[place, end]!r} is not an id in {nodes_place} "
            f"(rows with an unknown node: {len(set(wrong[:, 0])):,}). Add the node, or remove "
            "the edge.",
        )
    edges = undirected(pairs)
    if not (cells["text"] != "").any():
        return edges, None
    # A pair that is listed twice keeps what each of its rows says.
    said: dict[tuple[int, int], set[str]] = {}
    for (u, v), text in zip(np.sort(pairs, axis=1).tolist(), cells["text"], strict=True):
        said.setdefault((u, v), set()).add(text)
    return edges, ["\n".join(sorted(said[u, v] - {""})) for u, v in edges.tolist()]


def _joined(table: Table, names: Sequence[str]) -> pd.Series:
    columns = [table[name] for name in names]
    texts = ["\n".join(filter(None, parts)) for parts in zip(*columns, strict=True)]
    # The same text has the same vector whichever system's line ends its file has.
    return pd.Series([text.replace("\r\n", "\n") for text in texts], columns[0].index, dtype=object)


def _filled_rows(**columns: pd.Series | str) -> pd.DataFrame:
    cells = pd.DataFrame(columns, dtype=object)
    return cells[(cells.to_numpy() != "").any(axis=1)]
