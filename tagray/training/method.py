"""What a method declares, and the settings that every method shares."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context
from tagray.training.batch import Batch
from tagray.training.tensors import Inputs, Sizes

IGNORED = -100
Probability = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )


class TrainConfig(Settings):
    lr: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 5e-4
    batch_size: PositiveInt | None = None
    """None trains on the whole graph at once."""
    epochs: PositiveInt = 200
    patience: PositiveInt = 20
    stop_on: Literal["loss", "accuracy", "macro-f1"] = "loss"
    """The validation score that picks the epoch. Ties go to the lower loss."""
    label_smoothing: Probability = 0.0
    max_grad_norm: PositiveFloat | None = None


class Method(nn.Module):
    """A node classifier. Subclasses take (config, sizes), and define `forward`."""

    Config: ClassVar[type[TrainConfig]] = TrainConfig
    version: ClassVar[int] = 1
    """Part of every run's id. Raise it when the same settings come to give another result."""
    grid: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """What `--tune` searches."""
    reads: ClassVar[Literal["features", "lm"]] = "features"
    """Whether `--features` or `--lm` chooses its text model."""
    stackable: ClassVar[bool] = False
    """Promises that it runs under vmap, ignores padding, and is random only by `batch.dropout`."""
    sparse_input: ClassVar[bool] = False
    """Promises that node inputs go only into `batch.dropout` and `nn.Linear`."""
    gpu_share: ClassVar[float] = 0.25
    """How much of a GPU one trial needs."""
    decoupled_weight_decay: ClassVar[bool] = False
    """AdamW if true, or else Adam with an L2 penalty."""

    hops: int = 0
    """How far from a node its output looks, which is the number of `batch.blocks`."""

    def __init__(self, config: Any, sizes: Sizes) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def inputs(cls, config: Any, context: Context) -> Inputs:
        """By default, the whole adjacency and the `--features` as the node input "x"."""
        return Inputs(Adjacency(context.graph), nodes={"x": context.features()})

    @classmethod
    def inputs_depend_on_seed(cls, config: Any) -> bool:
        return False

    def decays(self, parameter: str) -> bool:
        """Whether weight decay applies to the parameter of this name."""
        return True

    def forward(self, batch: Batch) -> Tensor:
        """Logits, [batch.num_outputs, classes]."""
        raise NotImplementedError

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        """labels: [batch.num_outputs], IGNORED wherever a node is not one to train on."""
        return cross_entropy(self(batch), labels, self.config.label_smoothing)


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    """The mean over the rows that are not IGNORED, in a form that vmap batches well."""
    counted = labels != IGNORED
    log_probabilities = F.log_softmax(logits, -1)
    chosen = log_probabilities.gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * log_probabilities.mean(-1)
    return -(chosen * counted).sum(-1) / counted.sum(-1).clamp(min=1)
