"""A dataset folder: two tables, and perhaps a dataset.yaml."""

from pathlib import Path

from tagray.data.description import Description, TableFile
from tagray.data.from_tables import graph_from_tables
from tagray.data.graph import TextGraph
from tagray.data.tables import FORMATS, Table, read_table, table_format
from tagray.errors import TagrayError


def read_folder(path: Path, need_labels: bool = True) -> TextGraph:
    """`path` is the folder, or the YAML file that describes it."""
    folder, described = path.parent, [path]
    if path.is_dir():
        folder = path
        described = [p for p in path.iterdir() if p.name.lower() in ("dataset.yaml", "dataset.yml")]
    description = Description.read(min(described)) if described else Description()
    name = folder.resolve().name
    if description.graph:
        from tagray.data.pt_file import read_pt

        return description.describe(read_pt(folder / description.graph, name))

    nodes, edges = description.nodes, description.edges
    node_table = _table(folder, "nodes", nodes, [nodes.id, *nodes.text, nodes.label])
    edge_table = None
    if (edges.file or "").lower() not in ("none", "null"):
        edge_table = _table(folder, "edges", edges, [edges.source, edges.target])
    return graph_from_tables(name, node_table, edge_table, description, need_labels)


def _table(folder: Path, role: str, table: TableFile, columns: list[str]) -> Table:
    path = folder / table.file if table.file else _find(folder, role)
    return read_table(path, columns, table.sheet, table.encoding)


def _find(folder: Path, role: str) -> Path:
    tables = sorted(path for path in folder.iterdir() if table_format(path) in FORMATS)
    found = [path for path in tables if path.name.lower().split(".")[0] == role]
    if len(found) == 1:
        return found[0]
    problem = f"no {role} table, such as {role}.csv"
    if found:
        problem = f"several {role} tables ({', '.join(path.name for path in found)})"
    no_edges = ", or `edges: none` if there are none" if role == "edges" and not found else ""
    raise TagrayError(f"{folder} has {problem}. In dataset.yaml, write `{role}: FILE`{no_edges}.")
