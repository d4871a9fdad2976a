"""One way in for every kind of dataset."""

import os
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tagray.data.benchmarks import BENCHMARKS
from tagray.data.description import Description
from tagray.data.download import load_benchmark
from tagray.data.folder import read_folder
from tagray.data.from_arrays import graph_from_arrays, node_vectors
from tagray.data.from_tables import graph_from_tables
from tagray.data.graph import TextGraph
from tagray.data.scipy_docs import scipy_graph
from tagray.data.tables import Table
from tagray.errors import TagrayError, unknown


def load_graph(
    source: Any,
    edge_table: pd.DataFrame | None = None,
    /,
    need_labels: bool = True,
    **described: Any,
) -> TextGraph:
    """A graph from a dataset's name, a path, two DataFrames, a PyG `Data` or a networkx graph.

    For the last three, keywords say what dataset.yaml would, such as
    `nodes={"text": ["title", "abstract"]}, node="paper", name="papers"`.
    """
    if isinstance(source, TextGraph | str | os.PathLike):
        if described or edge_table is not None:
            raise TagrayError("A dataset given by name or path is described by its dataset.yaml.")
        return source if isinstance(source, TextGraph) else _from_name(source, need_labels)

    description = Description.parse(described, "load_graph")
    if isinstance(source, tuple) and len(source) == 2:
        source, edge_table = source
    elif hasattr(source, "edge_index"):
        return description.describe(graph_from_arrays("graph", "The Data object", source.to_dict()))
    elif hasattr(source, "adj"):
        source, edge_table = _networkx_frames(source, description)
    if not isinstance(source, pd.DataFrame) or not isinstance(edge_table, pd.DataFrame | None):
        raise TagrayError(
            f"Cannot make a graph of a {type(source).__name__}. Give a name, a path, two "
            "DataFrames, a PyG Data or a networkx graph."
        )
    if source.index.name is not None and source.index.name not in source:
        source = source.reset_index()
    nodes = Table.of(source, "The nodes table")
    edges = None if edge_table is None else Table.of(edge_table, "The edges table")
    return graph_from_tables("graph", nodes, edges, description, need_labels)


def with_features(graph: TextGraph, path: str | Path) -> TextGraph:
    """The graph with the node vectors of a .npy file, a row for each node in the graph's order."""
    try:
        vectors = np.load(Path(path).expanduser(), allow_pickle=False)
        return replace(graph, features=node_vectors(vectors, graph.num_nodes))
    except (OSError, ValueError, EOFError) as error:
        raise TagrayError(f"Cannot use {path} as features of {graph.name}: {error}") from None


def _from_name(source: str | os.PathLike[str], need_labels: bool) -> TextGraph:
    path = Path(source).expanduser()
    if source == "scipy" or source in BENCHMARKS:
        if path.is_dir() and any(path.glob("nodes.*")):
            raise TagrayError(
                f"{source} names both a dataset of tagray's and a folder here. Write ./{source} "
                "for the folder, or start elsewhere for the other."
            )
        return scipy_graph() if source == "scipy" else load_benchmark(str(source))
    if not path.exists():
        beside = [str(other) for other in path.parent.glob("*") if other.is_dir()]
        known = ["scipy", *BENCHMARKS, *get_close_matches(str(path), beside)]
        raise unknown("dataset", str(source), known, "Nor is there such a folder or file.")
    if path.is_dir() or path.suffix.lower() in (".yaml", ".yml"):
        return read_folder(path, need_labels)
    if path.suffix.lower() in (".pt", ".pth"):
        from tagray.data.pt_file import read_pt

        return read_pt(path, path.stem)
    raise TagrayError(
        f"{path} is a single file. Name the folder that holds the nodes and edges tables, its "
        "dataset.yaml, or a .pt file."
    )


def _networkx_frames(graph: Any, description: Description) -> tuple[pd.DataFrame, pd.DataFrame]:
    nodes = [{**values, description.nodes.id: str(node)} for node, values in graph.nodes(data=True)]
    ends = description.edges.source, description.edges.target
    edges = [
        {**values, ends[0]: str(u), ends[1]: str(v)} for u, v, values in graph.edges(data=True)
    ]
    return pd.DataFrame(nodes, dtype=object), pd.DataFrame(
        edges or dict.fromkeys(ends, ()), dtype=object
    )
