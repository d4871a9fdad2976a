"""The registry of methods. Listing them imports none, and so does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from tagray.errors import unknown

if TYPE_CHECKING:
    from tagray.training.method import Method


class Entry(NamedTuple):
    location: str
    family: str
    summary: str


REGISTRY = {
    "mlp": Entry("mlp:MLP", "text only", "A perceptron on node vectors"),
    "gcn": Entry("gcn:GCN", "GNN", "Graph convolutions (Kipf and Welling, 2017)"),
    "gat": Entry("gat:GAT", "GNN", "Graph attention (Veličković et al., 2018)"),
    "sage": Entry("sage:SAGE", "GNN", "Sampled neighbours (Hamilton et al., 2017)"),
    "hybrid": Entry("hybrid:Hybrid", "LM + GNN", "A GCN that attends to the classes' names"),
    "engine": Entry("engine:Engine", "LM + GNN", "GNN ladders beside a frozen LM's layers"),
    "llaga": Entry("llaga.model:LLaGA", "LM + GNN", "Graph tokens in a frozen LM's prompt"),
    "sheaformer": Entry(
        "sheaformer.model:SheaFormer", "LM + GNN", "A sheaf over LLM-written relations"
    ),
}


def find_method(name: str) -> type["Method"]:
    if name not in REGISTRY:
        raise unknown("method", name, REGISTRY)
    module, attribute = REGISTRY[name].location.split(":")
    return getattr(import_module(f"{__name__}.{module}"), attribute)
