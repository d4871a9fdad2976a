"""Scores of predictions, for any number of runs at once."""

import torch
from torch import Tensor

from tagray.training.method import cross_entropy

SCORES = ("loss", "accuracy", "macro_f1")


def scores(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """From logits [..., nodes, classes] and labels [..., nodes].

    Macro-F1 averages over the classes that occur among the labels or the predictions. A node
    whose logits are all equal has no answer, and counts as wrong.
    """
    classes = torch.arange(logits.size(-1), device=logits.device)
    answered = logits.amax(-1, keepdim=True) > logits.amin(-1, keepdim=True)
    predicted = (logits.argmax(-1, keepdim=True) == classes) & answered
    actual = labels[..., None] == classes
    hits = (predicted & actual).sum(-2).double()
    mentions = predicted.sum(-2) + actual.sum(-2)
    return {
        "loss": cross_entropy(logits, labels).double(),
        "accuracy": hits.sum(-1) / labels.size(-1),
        "macro_f1": (2 * hits / mentions.clamp(min=1)).sum(-1) / (mentions > 0).sum(-1),
    }
