"""GLEM (Zhao et al., 2023)."""

from dataclasses import dataclass, replace

import numpy as np
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from tagray.data.splits import Supervision
from tagray.models.cascade import Cascade, CascadeConfig, language_model, on_embeddings
from tagray.models.fine_tuned import DEBERTA_BASE, FineTuned
from tagray.models.sage import SAGE
from tagray.stages.context import Context
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.training.batch import Batch
from tagray.training.method import Method, Probability
from tagray.training.tensors import Inputs
from tagray.training.trained import Applied, trained_model


@dataclass(frozen=True, eq=False)
class PseudoLabels(Stage):
    """Each node's `label`, given or else the teacher's, and its `weight` in a mean over all nodes.

    That mean is (1 - share) times the given labels' mean loss plus `share` times the teacher's.
    """

    title = "pseudo-labels"

    teacher: Applied
    supervision: Supervision
    share: float

    def write(self, out: StageFolder, cache: StageCache) -> None:
        label, train = cache[self.teacher]["logits"].argmax(1), self.supervision.train
        weight = np.full(len(label), self.share / max(len(label) - len(train), 1))
        label[train], weight[train] = (
            self.supervision.train_labels,
            (1 - self.share) / max(len(train), 1),
        )
        out["label"], out["weight"] = label, (len(label) * weight).astype(np.float32)


class Student(Method):
    """Learns from the table of `PseudoLabels`."""

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        label, weight = (
            batch.graph.tables["pseudo"][n][batch.outputs] for n in ("label", "weight")
        )
        smoothing = self.config.label_smoothing
        return (
            weight
            * F.cross_entropy(self(batch), label, reduction="none", label_smoothing=smoothing)
        ).mean()


class StudentLM(Student, FineTuned):
    pass


class StudentGNN(Student, SAGE):
    pass


class GLEM(Student, Cascade):
    """An LM and a GNN on its embeddings first learn the given labels. Then, in each round, the LM
    also learns the GNN's predictions (the E-step), and a new GNN the LM's (the M-step).

    The last GNN is the run's model.
    """

    class Config(CascadeConfig):
        batch_size: None = None
        encoder: str = DEBERTA_BASE
        rounds: PositiveInt = 1
        round_epochs: PositiveInt = 1
        """The LM's passes over all nodes in an E-step."""
        lm_pseudo_weight: Probability = 0.5
        gnn_pseudo_weight: Probability = 0.5

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        def taught_by(teacher: Applied, share: float) -> dict[str, Stage]:
            assert context.supervision is not None
            return {"pseudo": PseudoLabels(teacher, context.supervision, share)}

        lm, targets = language_model(context, "LM 0", config), None
        for number in range(1, config.rounds + 1):
            gnn = trained_model(
                context,
                f"GNN {number}",
                StudentGNN if targets else SAGE,
                SAGE.Config.within(config),
                on_embeddings(context, x=lm),
                targets=targets,
            )
            lm = language_model(
                context,
                f"LM {number}",
                config,
                StudentLM,
                start=lm,
                targets=taught_by(gnn, config.lm_pseudo_weight),
                epochs=config.round_epochs,
            )
            targets = taught_by(lm, config.gnn_pseudo_weight)
        return replace(on_embeddings(context, x=lm), tables=targets or {})
