"""TAPE (He et al., 2024)."""

import re
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from tagray.models.cascade import Cascade, CascadeConfig, language_model, on_embeddings
from tagray.models.fine_tuned import DEBERTA_BASE
from tagray.models.sage import SAGE
from tagray.stages.context import Context
from tagray.stages.writing import Explanations, literal
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.training.batch import Batch
from tagray.training.method import Reads, cross_entropy
from tagray.training.tensors import Inputs, Sizes

REQUEST = (
    "Which of these classes does the {node} below belong to: {classes}? List the classes that fit, "
    "the likeliest first, and then explain why.\n\n{{0}}"
)
OPENING = "The likeliest class is"


class TAPE(Cascade):
    """An LLM ranks the classes for each node and explains why. One LM is fine-tuned on the texts
    and another on the explanations. Three GNNs read the two embeddings and the ranked guesses,
    each with its own loss, and their logits are averaged.

    Departure: the three GNNs stop at one epoch, which their average picks.
    """

    class Config(CascadeConfig):
        encoder: str = DEBERTA_BASE
        guesses: PositiveInt = 5
        explanation_tokens: PositiveInt = 256
        explanation_context: PositiveInt | None = None
        """How many tokens of the text the writer reads. None is `--max-tokens`."""

    reads = Reads(lm="any", writer=True, tunes_encoder=True)

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        graph, classes = context.graph, ", ".join(context.described_classes)
        request = REQUEST.format(node=literal(graph.node_kind), classes=literal(classes))
        task = context.writing(
            request, OPENING, config.explanation_context, config.explanation_tokens
        )
        explanations = Explanations(task, graph)
        inputs = on_embeddings(
            context,
            x=language_model(context, "LM", config),
            explanation=language_model(context, "explanations' LM", config, texts=explanations),
        )
        guesses = Guesses(explanations, context.class_names, config.guesses)
        return replace(inputs, nodes=inputs.nodes | {"guesses": guesses})

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.others = nn.ModuleDict(
            {
                name: SAGE(config, replace(sizes, widths={"x": sizes.widths[name]}))
                for name in ("explanation", "guesses")
            }
        )

    def each_gnn(self, batch: Batch) -> Tensor:
        gnns: dict[str, SAGE] = {"x": self, **self.others}  # type: ignore[dict-item]
        return torch.stack(
            [gnn.from_vectors(gnn.node_input(batch, name), batch) for name, gnn in gnns.items()]
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.each_gnn(batch).mean(0)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        logits = self.each_gnn(batch)
        return cross_entropy(
            logits, labels.expand(len(logits), -1), self.config.label_smoothing
        ).sum()


@dataclass(frozen=True, eq=False)
class Guesses(Stage):
    """x [nodes, count * classes]: one-hot, the first classes that each explanation names."""

    title = "ranked guesses"

    explanations: Stage
    names: tuple[str, ...]
    count: int

    def write(self, out: StageFolder, cache: StageCache) -> None:
        texts = cache[self.explanations].read_texts()
        number = {name.casefold(): place for place, name in enumerate(self.names)}
        # The longest first, so that "Baby Products" is not taken for "Baby".
        choices = "|".join(map(re.escape, sorted(number, key=len, reverse=True)))
        pattern = re.compile(rf"(?<!\w)(?:{choices})(?!\w)")
        x = out.allocate("x", (len(texts), self.count * len(self.names)), np.float32)
        for node, text in enumerate(texts):
            named = list(dict.fromkeys(pattern.findall(text.casefold())))[: self.count]
            x[node, [rank * len(self.names) + number[name] for rank, name in enumerate(named)]] = 1
