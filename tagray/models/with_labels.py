"""Trainable label propagation (Wang et al., 2022), which a method may add to its logits."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt
from torch import Tensor, nn

from tagray.models.gnn import LayersConfig
from tagray.stages.context import Context, Dependence
from tagray.stages.labels import KnownLabels, PropagatedLabels
from tagray.training.batch import Batch
from tagray.training.method import Method
from tagray.training.tensors import Inputs, Sizes

_LABEL_DROPOUT = 0.3


class LabelsConfig(LayersConfig):
    label_hops: NonNegativeInt = 0
    """How far training labels are propagated. 0 leaves them out."""


class WithLabels(Method):
    """Each hop has a learned matrix from labels to logits, so neighbours need not agree."""

    def __init__(self, config: LabelsConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        if config.label_hops:
            self.from_labels = nn.Linear(sizes.widths["labels"], sizes.num_classes, bias=False)
            nn.init.zeros_(self.from_labels.weight)

    @classmethod
    def inputs_depend_on(cls, config: Any) -> Dependence:
        return "split" if config.label_hops else "graph"

    @classmethod
    def inputs(cls, config: Any, context: Context) -> Inputs:
        inputs = super().inputs(config, context)
        if not (given := context.supervision):
            return inputs
        known = KnownLabels("labels", context.graph, given.train, given.train_labels)
        labels = PropagatedLabels(inputs.adjacency, context.fitted(known), config.label_hops)
        return replace(inputs, nodes=inputs.nodes | {"labels": labels})

    def plus_labels(self, logits: Tensor, batch: Batch) -> Tensor:
        if not self.config.label_hops:
            return logits
        shares = batch.node("labels", outputs_only=True)
        return logits + self.from_labels(batch.dropout(shares, _LABEL_DROPOUT))
