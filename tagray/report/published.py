"""Accuracies in percent, as the two papers print them. None of them is ours."""

from collections.abc import Iterator
from typing import Any

THESIS, PAPER = "thesis", "SheaFormer paper"

# Tables 4.1 and 4.2, by method and ratio: Cora, WikiCS.
_THESIS = {
    ("gcn", 0.6): (86.34, 81.35),
    ("gat", 0.6): (86.63, 81.85),
    ("sage", 0.1): (81.10, 82.39),
    ("sage", 0.2): (84.35, 83.77),
    ("sage", 0.3): (85.60, 84.66),
    ("sage", 0.6): (86.52, 85.40),
    ("engine", 0.1): (83.03, 83.44),
    ("engine", 0.2): (84.87, 84.44),
    ("engine", 0.3): (86.90, 85.74),
    ("engine", 0.6): (89.85, 86.99),
    ("llaga", 0.1): (57.09, 70.97),
    ("llaga", 0.2): (74.50, 76.85),
    ("llaga", 0.3): (80.74, 78.33),
    ("llaga", 0.6): (85.09, 82.60),
    ("hybrid", 0.1): (82.92, 78.98),
    ("hybrid", 0.2): (85.18, 80.31),
    ("hybrid", 0.3): (84.44, 81.90),
    ("hybrid", 0.6): (86.69, 83.11),
}
# Table 2. SheaFormer's is the row for LLaMA-2-7B.
_PAPER_DATASETS = ("cora", "citeseer", "wikics", "ogbn-arxiv", "arxiv-2023", "ogbn-products")
_PAPER: dict[str, tuple[float | None, ...]] = {
    "mlp": (74.32, 71.13, 68.41, 55.54, 65.39, 56.66),
    "gcn": (86.90, 72.98, 76.33, 71.51, 67.60, 69.86),
    "sage": (85.73, 73.61, 79.56, 71.92, 69.06, 69.75),
    "gat": (85.73, 74.23, 78.21, 71.64, 67.84, 69.57),
    "graphformers": (80.44, 71.28, 72.07, 67.25, 62.87, 68.15),
    "nodeformer": (88.48, 75.74, 75.47, 69.60, 67.44, 67.26),
    "bert": (80.15, 73.17, 78.33, 72.78, 77.46, 76.01),
    "sbert": (78.82, 72.79, 77.92, 71.42, 77.53, 75.07),
    "deberta": (77.79, 73.13, 75.11, 72.90, 77.25, 75.61),
    "giant": (85.52, 72.38, 75.81, 74.26, 72.18, 74.06),
    "glem": (85.60, 75.89, 78.92, 74.69, 78.58, 73.77),
    "tape": (88.52, None, None, 74.65, 79.23, 79.76),
    "simteg": (88.04, 77.22, 79.07, 75.29, 79.51, 74.51),
    "lora": (79.95, 73.61, 78.91, 74.94, 78.85, 75.50),
    "ia3": (76.43, 71.07, 70.08, 71.87, 78.14, 75.82),
    "prompt-tuning": (73.73, 69.62, 67.14, 71.34, 74.78, 74.50),
    "lst": (77.60, 75.05, 77.59, 73.68, 77.82, 76.10),
    "sheaformer": (90.06, 77.97, 80.64, 76.12, 79.41, 80.54),
}


def published(dataset: str, model: str, ratio: Any, split: str) -> Iterator[tuple[str, float]]:
    """(source, accuracy) of what was published for a cell. A dataset goes by its name."""
    dataset, ratio = dataset.lower(), 0.6 if ratio == "all" else ratio
    if split != "own":
        thesis = dict(zip(("cora", "wikics"), _THESIS.get((model, ratio), ()), strict=False))
        yield from [(THESIS, thesis[dataset])] if dataset in thesis else ()
    # The paper does not state its splits, so its figures stand beside our whole training pool.
    figure = dict(zip(_PAPER_DATASETS, _PAPER.get(model, ()), strict=False)).get(dataset)
    if figure and ratio == 0.6:
        yield PAPER, figure
