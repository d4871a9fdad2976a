"""The benchmarks' .pt files, read without running anything that they hold."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tagray.data.from_arrays import graph_from_arrays
from tagray.data.graph import TextGraph
from tagray.errors import TagrayError


class _Inert:
    """Takes the attributes of a pickled container, and has no behaviour."""


_CONTAINERS = (
    "torch_geometric.data.data.Data",
    "torch_geometric.data.data.DataEdgeAttr",
    "torch_geometric.data.data.DataTensorAttr",
    "torch_geometric.data.storage.GlobalStorage",
    "torch_sparse.tensor.SparseTensor",
    "torch_sparse.storage.SparseStorage",
)
# NumPy's arrays and scalars of numbers and text, as NumPy 1 and 2 name them, but none of objects.
_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
    *(
        (rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}")
        for rebuild in (np.empty(0).__reduce__()[0], np.int64(0).__reduce__()[0])
        if callable(rebuild)
        for core in ("core", "_core")
    ),
]


def read_pt(path: Path, name: str) -> TextGraph:
    return graph_from_arrays(name, str(path), read_attributes(path))


def read_attributes(path: Path) -> dict[str, Any]:
    """What a saved dict or PyG `Data` holds. An `adj_t` becomes an `edge_index`."""
    try:
        saved = _load(path)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)|but got <class '(.*?)'", str(error))
        if not culprit:
            raise TagrayError(f"{path} is refused: it is not a file of plain tensors.") from None
        raise TagrayError(
            f"{path} is refused: it holds a {culprit[1] or culprit[2]}, and loading that could run "
            "code. Save a dict of tensors, lists and strings instead."
        ) from None
    except Exception as error:  # A damaged pickle can fail in any way.
        raise TagrayError(f"Cannot read {path} as a torch file: {error}") from None
    if isinstance(saved, _Inert):
        saved = vars(saved)
        if isinstance(saved.get("_store"), _Inert):  # PyG 1 kept the attributes on Data itself.
            saved = vars(saved["_store"]).get("_mapping")
    if not isinstance(saved, dict):
        raise TagrayError(f"{path} must hold a PyG Data or a dict, not a {type(saved).__name__}.")
    if saved.get("edge_index") is None and saved.get("adj_t") is not None:
        try:
            saved["edge_index"] = _edge_index(saved["adj_t"])
        except AttributeError, KeyError, TypeError:
            raise TagrayError(f"{path}: `adj_t` must be a sparse matrix.") from None
    return saved


def _load(path: Path) -> Any:
    """Allow our list alone, whatever other libraries have told torch to trust."""
    serialization = torch.serialization
    trusted = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        with serialization.safe_globals([*((_Inert, name) for name in _CONTAINERS), *_NUMPY]):
            return torch.load(path, map_location="cpu", weights_only=True)
    finally:
        serialization.add_safe_globals(trusted)


def _edge_index(adjacency: Any) -> torch.Tensor:
    if isinstance(adjacency, torch.Tensor):
        return adjacency.to_sparse_coo().coalesce().indices()
    storage = vars(adjacency.storage)
    row = storage["_row"]
    if row is None:
        row = torch.repeat_interleave(storage["_rowptr"].diff())
    return torch.stack([row, storage["_col"]])
