"""The registry of methods. Listing them imports none, and so does not import torch."""

from collections.abc import Sequence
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
    "bert": Entry("fine_tuned:BERT", "text only", "BERT with all weights fine-tuned"),
    "sbert": Entry("fine_tuned:SentenceBERT", "text only", "A Sentence-BERT, likewise"),
    "deberta": Entry("fine_tuned:DeBERTa", "text only", "DeBERTa, likewise"),
    "lora": Entry("adapters:LoRA", "adapter", "Low-rank updates of a frozen LM"),
    "ia3": Entry("adapters:IA3", "adapter", "Learned scales in a frozen LM"),
    "prompt-tuning": Entry("adapters:PromptTuning", "adapter", "Learned tokens before the text"),
    "lst": Entry("lst:LST", "adapter", "A narrow transformer beside a frozen LM"),
    "gcn": Entry("gcn:GCN", "GNN", "Graph convolutions"),
    "gat": Entry("gat:GAT", "GNN", "Attention over neighbours"),
    "sage": Entry("sage:SAGE", "GNN", "GraphSAGE, on sampled neighbours"),
    "appnp": Entry("appnp:APPNP", "GNN", "Predictions, propagated by personalised PageRank"),
    "gprgnn": Entry("appnp:GPRGNN", "GNN", "The same, with a learned weight for each distance"),
    "sign": Entry("sign:SIGN", "GNN", "A perceptron on vectors that are propagated once"),
    "nodeformer": Entry("nodeformer:NodeFormer", "graph transformer", "All-pairs attention"),
    "graphformers": Entry(
        "graphformers:GraphFormers", "graph transformer", "Neighbours meet between an LM's layers"
    ),
    "simteg": Entry("simteg:SimTeG", "LM + GNN", "LoRA, then a GNN on its embeddings"),
    "giant": Entry(
        "giant:GIANT", "LM + GNN", "An LM that learned to predict neighbours, then a GNN"
    ),
    "glem": Entry("glem:GLEM", "LM + GNN", "An LM and a GNN that teach each other"),
    "tape": Entry("tape:TAPE", "LM + GNN", "GNNs on an LLM's explanations and guesses"),
    "hybrid": Entry("hybrid:Hybrid", "LM + GNN", "A GCN that attends to the classes' names"),
    "engine": Entry("engine:Engine", "LM + GNN", "GNN ladders beside a frozen LM's layers"),
    "llaga": Entry("llaga.model:LLaGA", "LM + GNN", "Graph tokens in a frozen LM's prompt"),
    "sheaformer": Entry(
        "sheaformer.model:SheaFormer", "LM + GNN", "A sheaf over LLM-written relations"
    ),
}
FAMILIES = [*dict.fromkeys(entry.family for entry in REGISTRY.values()), "own", "ensemble"]
"""In the order of a table's groups."""


def family_of(name: str) -> str:
    if name in REGISTRY:
        return REGISTRY[name].family
    return "ensemble" if name == "ensemble" else "own"


def method_names(models: Sequence[str]) -> dict[str, str]:
    """What tables and axes call each `--model`: one from a file goes by its class, if it can."""
    short = {model: model.rpartition(".py:")[2] for model in models}
    taken = [*short.values(), *REGISTRY, "ensemble"]
    return {model: name if taken.count(name) == 1 else model for model, name in short.items()}


def find_method(name: str) -> type[Method]:
    if ".py:" in name or name.endswith(".py"):
        from tagray.models.user.method import load_method

        return load_method(name)
    if name not in REGISTRY:
        hint = "For an ensemble, add --ensemble." * (name == "ensemble")
        raise unknown("method", name, REGISTRY, hint)
    module, attribute = REGISTRY[name].location.split(":")
    return getattr(import_module(f"{__name__}.{module}"), attribute)
