"""A graph in tagray's own format, which the run store and the dataset cache keep."""

import gzip
import json
from dataclasses import fields
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tagray.data.graph import TextGraph
from tagray.files import atomic, write_arrays


def write_graph(graph: TextGraph, folder: Path) -> None:
    values = {field.name: getattr(graph, field.name) for field in fields(graph)}
    arrays = {k: v for k, v in values.items() if isinstance(v, np.ndarray)}
    others = json.dumps({name: value for name, value in values.items() if name not in arrays})
    with atomic(folder) as scratch:
        scratch.mkdir()
        write_arrays(scratch / "arrays.safetensors", arrays)
        (scratch / "graph.json.gz").write_bytes(gzip.compress(others.encode(), compresslevel=1))


def read_graph(folder: Path) -> TextGraph:
    values = json.loads(gzip.decompress((folder / "graph.json.gz").read_bytes()))
    for name in ("classes", "class_names", "class_descriptions"):
        values[name] = values[name] and tuple(values[name])
    return TextGraph(**values | load_file(folder / "arrays.safetensors"))
