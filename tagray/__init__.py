"""Hyper-parameter studies of node classifiers on text-attributed graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tagray.data.load import load_graph
    from tagray.errors import TagrayError
    from tagray.predict.labelling import label_nodes
    from tagray.sweep.study import Study

__all__ = ["Study", "TagrayError", "label_nodes", "load_graph"]
_HOMES = {
    "Study": "sweep.study",
    "TagrayError": "errors",
    "load_graph": "data.load",
    "label_nodes": "predict.labelling",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tagray --help` stays quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tagray' has no attribute {name!r}")
    return getattr(import_module(f"tagray.{_HOMES[name]}"), name)
