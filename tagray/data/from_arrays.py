"""A graph from the attributes of a PyG `Data`, under the names that the benchmarks' files use."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
from tagray.errors import TagrayError


def graph_from_arrays(name: str, place: str, values: Mapping[str, Any]) -> TextGraph:
    """From `raw_texts`, `edge_index` and `y`, and any of `x`, `label_name`, `ids` and the masks."""

    def get(*keys: str, required: bool = False) -> Any:
        found = next((values[key] for key in keys if values.get(key) is not None), None)
        if found is None and required:
            raise TagrayError(
                f"{place} has no `{keys[0]}`. It holds: {', '.join(map(str, values))}."
            )
        return found

    try:
        texts = get("raw_texts", "raw_text", "texts", "text", required=True)
        check_size(place, nodes=(num_nodes := len(texts)))
        labels, classes = _labels(
            get("y", required=True), get("label_name", "label_names"), num_nodes
        )
        masks = [get(f"{part}_mask", f"{part}_masks") for part in ("train", "val", "test")]
        return TextGraph(
            name=name,
            ids=_ids(get("ids"), num_nodes),
            texts=[_text(text) for text in texts],
            labels=labels,
            classes=classes,
            edges=_edges(get("edge_index", required=True), num_nodes),
            features=None if get("x") is None else node_vectors(get("x"), num_nodes),
            own_splits=None if any(m is None for m in masks) else _splits(masks, num_nodes),
        )
    except (ValueError, TypeError) as error:
        raise TagrayError(f"{place}: {error}") from None


def node_vectors(x: Any, num_nodes: int) -> np.ndarray:
    vectors = np.asarray(_array(x), dtype=np.float32)
    if vectors.ndim != 2 or len(vectors) != num_nodes or not vectors.shape[1]:
        raise ValueError(
            f"the node vectors must be [{num_nodes}, width], not {list(vectors.shape)}."
        )
    if not (finite := np.isfinite(vectors).all(axis=1)).all():
        raise ValueError(f"the vector of node number {finite.argmin()} is not finite.")
    return vectors


def _array(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and len(value) and hasattr(value[0], "detach"):
        return np.stack([_array(part) for part in value])
    if hasattr(value, "detach"):  # A tensor, perhaps sparse or in a type that NumPy lacks.
        value = value.detach().cpu().to_dense()
        return (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def _text(text: Any) -> str:
    if text is None or (isinstance(text, float) and np.isnan(text)):
        return ""
    if not isinstance(text, str):
        raise TypeError(f"each text must be a string, not {type(text).__name__}.")
    return str(text).strip()


def _ids(ids: Any, num_nodes: int) -> list[str]:
    texts = [str(id_) for id_ in (range(num_nodes) if ids is None else _array(ids).tolist())]
    if not len(texts) == len(set(texts)) == num_nodes:
        raise ValueError(f"`ids` must hold {num_nodes} different values, one for each text.")
    return texts


def _labels(
    y: Any, names: Sequence[Any] | None, num_nodes: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """A negative or NaN label marks a node to predict."""
    y = _array(y)
    if y.shape not in ((num_nodes,), (num_nodes, 1)):
        raise ValueError(
            f"`y` must hold one class for each of {num_nodes} texts, not {list(y.shape)}."
        )
    y = np.nan_to_num(y.ravel().astype(float), nan=UNLABELLED).clip(min=UNLABELLED)
    if (y % 1).any():
        raise ValueError("`y` must hold whole numbers.")
    labels = y.astype(np.int64)
    if names is None:
        used = np.unique(labels[labels != UNLABELLED])
        numbers = np.where(labels == UNLABELLED, UNLABELLED, np.searchsorted(used, labels))
        return numbers, tuple(map(str, used))
    if labels.max(initial=0) >= len(names):
        raise ValueError(f"`y` holds class {labels.max()}, but only {len(names)} have names.")
    if len(set(map(str, names))) < len(names):
        raise ValueError("`label_name` must name each class once.")
    return labels, tuple(map(str, names))


def _edges(edge_index: Any, num_nodes: int) -> np.ndarray:
    index = _array(edge_index)
    if index.size and (index.ndim != 2 or len(index) != 2):
        raise ValueError(f"`edge_index` must be [2, edges], not {list(index.shape)}.")
    if len(wrong := np.argwhere((index < 0) | (index >= num_nodes))):
        end, edge = wrong[0]
        raise ValueError(
            f"edge {edge} names node {index[end, edge]}, but there are {num_nodes} texts."
        )
    return undirected(index.T)


def _splits(masks: Sequence[Any], num_nodes: int) -> np.ndarray:
    """Each mask is [nodes], [nodes, splits], or a list of [nodes]."""

    def by_split(mask: Any) -> np.ndarray:
        array = np.atleast_2d(_array(mask))
        array = array if array.shape[1] == num_nodes else array.T
        if array.shape[1] != num_nodes or not np.isin(array, (0, 1)).all():
            raise ValueError(f"each mask must hold true or false for each of {num_nodes} nodes.")
        return array.astype(bool)

    train, val, test = np.broadcast_arrays(*map(by_split, masks))
    if ((train & val) | (train & test) | (val & test)).any():
        raise ValueError("a node is in more than one of the train, val and test masks.")
    return np.select([train, val, test], [TRAIN, VAL, TEST], NO_PART).astype(np.int8)
