"""What a method declares, and the settings that every method shares."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context, Dependence
from tagray.training import fields
from tagray.training.batch import Batch
from tagray.training.tensors import GraphTensors, Inputs, Sizes

IGNORED = -100
Probability = Annotated[float, Field(ge=0, lt=1)]
StopOn = Literal["loss", "accuracy", "macro-f1"]
Outputs = Mapping[str, Tensor | list[str]]
"""Named results with a row for each of a batch's outputs."""

_VALUES_AT_ONCE = 1 << 20
"""Output nodes times input width. Their fields are up to a hundred times as large."""


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )

    @classmethod
    def within(cls, other: BaseModel, **values: Any) -> Self:
        """The part of a wider set of settings that this class declares."""
        return cls(**other.model_dump(include=set(cls.model_fields)) | values)


class TrainConfig(Settings):
    lr: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 5e-4
    batch_size: PositiveInt | None = None
    """None trains on the whole graph at once."""
    epochs: PositiveInt = 200
    patience: PositiveInt = 20
    stop_on: StopOn = "loss"
    """The validation score that picks the epoch. Ties go to the lower loss."""
    label_smoothing: Probability = 0.0
    max_grad_norm: PositiveFloat | None = None


@dataclass(frozen=True)
class Reads:
    """Which of a study's text models a method takes. Its `encoder` parameter may name one more."""

    features: str | None = None
    """The default for `--features`, if it takes node vectors."""
    lm: Literal["causal", "any"] | None = None
    """What `--lm` must be, if it takes that. An `encoder` stands in for any."""
    writer: bool = False
    tunes_encoder: bool = False
    """Whether all of the encoder's weights learn, so that it cannot be quantised."""


class Method(nn.Module):
    """A node classifier. Subclasses take (config, sizes), and define `forward`."""

    Config: ClassVar[type[TrainConfig]] = TrainConfig
    version: ClassVar[int] = 1
    """Part of every run's id. Raise it when the same settings come to give another result."""
    grid: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """What `--tune` searches."""
    reads: ClassVar[Reads] = Reads(features="tfidf")
    stackable: ClassVar[bool] = False
    """Promises that it runs under vmap, ignores padding, and is random only by `batch.dropout`."""
    sparse_input: ClassVar[bool] = False
    """Promises that node inputs go only into `batch.dropout` and `nn.Linear`."""
    gpu_share: ClassVar[float] = 0.25
    """How much of a GPU one trial needs."""
    decoupled_weight_decay: ClassVar[bool] = False
    """AdamW if true, or else Adam with an L2 penalty."""
    after_training: ClassVar[tuple[str, ...]] = ()
    """Parameters that only `read_out` uses. Runs that differ in no other are trained once."""
    location: ClassVar[str | None] = None
    """`FILE.py:Class`, for a user's method."""

    hops: int = 0
    """How far from a node its output looks, which is the number of `batch.blocks`."""

    def __init__(self, config: Any, sizes: Sizes) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def check(cls, config: Any, num_classes: int) -> None:
        """Refuse, while the study is planned, settings that could not be trained."""

    # What it reads

    @classmethod
    def inputs(cls, config: Any, context: Context) -> Inputs:
        """By default, the whole adjacency and the `--features` as the node input "x"."""
        return Inputs(Adjacency(context.graph), nodes={"x": context.features()})

    @classmethod
    def inputs_depend_on(cls, config: Any) -> Dependence:
        """With "seed" the context has the run's seed, and with "split" also its labels."""
        return "graph"

    @classmethod
    def encoder_name(cls, config: Any, features_model: str | None) -> str | None:
        """The checkpoint for `context.text.encoder`."""
        return getattr(config, "encoder", None)

    def fields(
        self,
        graph: GraphTensors,
        outputs: Tensor,
        noise: Tensor | None = None,
        widths: fields.Widths = fields.exact_widths,
    ) -> fields.Field:
        """What each row of outputs [batches, size] looks at. noise [batches] is set in training."""
        return fields.receptive_fields(graph.arcs, outputs, self.hops, widths)

    def batch(self, graph: GraphTensors, outputs: Tensor, noise: Tensor | None = None) -> Batch:
        field = self.fields(graph, outputs[None], None if noise is None else noise[None])
        return Batch(graph, self.hops, field[0], noise, is_unpadded=True)

    def training_batch(self, graph: GraphTensors, outputs: Tensor, noise: Tensor) -> Batch:
        if self.config.batch_size is None:
            return Batch(graph, self.hops, None, noise)
        return self.batch(graph, outputs, noise)

    # What it computes

    def forward(self, batch: Batch) -> Tensor:
        """Logits, [batch.num_outputs, classes]."""
        raise NotImplementedError

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        """labels: [batch.num_outputs], IGNORED wherever a node is not one to train on."""
        return cross_entropy(self(batch), labels, self.config.label_smoothing)

    @classmethod
    def has_read_out(cls, config: Any) -> bool:
        """Whether the trained model predicts by something other than `forward`."""
        return False

    def read_out(self, batch: Batch) -> Outputs:
        """The final `logits`. Other entries of one value a node are kept as notes."""
        return {"logits": self(batch)}

    def read_out_and_forward(self, batch: Batch) -> Outputs:
        """For two runs that share weights. It may add the result of `forward` as `plain_logits`."""
        return self.read_out(batch)

    # How it is trained

    @classmethod
    def for_training(cls, config: Any) -> Any:
        """With the `after_training` parameters at their defaults."""
        defaults = {name: cls.Config.model_fields[name].default for name in cls.after_training}
        return config.model_copy(update=defaults)

    @classmethod
    def can_stack(cls, config: Any) -> bool:
        return cls.stackable

    def decays(self, parameter: str) -> bool:
        """Whether weight decay applies to the parameter of this name."""
        return True

    def lr_factor(self, parameter: str) -> float:
        """The parameter's learning rate over `lr`."""
        return 1

    @property
    def evaluates_whole_graph(self) -> bool:
        return self.config.batch_size is None

    def loads(self, graph: GraphTensors, outputs: Tensor) -> tuple[list[int], int]:
        """How much memory each output takes, and how much may be taken at once, in any unit."""
        return [1] * len(outputs), max(256, _VALUES_AT_ONCE // max(graph.sizes.widths.values()))

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def place(self, device: torch.device, dtype: torch.dtype) -> Self:
        return self.to(device, dtype)

    def learned(self) -> dict[str, Tensor]:
        """The live tensors that training changes, which are all that a run keeps."""
        return self.state_dict()

    def load_learned(self, weights: Mapping[str, Any]) -> None:
        """Take those of `weights`, tensors or arrays, that this model has."""
        for name, own in self.learned().items():
            if name in weights:
                own.copy_(torch.as_tensor(weights[name]).view_as(own))


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    """The mean over the rows that are not IGNORED, in a form that vmap batches well."""
    counted = labels != IGNORED
    log_probabilities = F.log_softmax(logits, -1)
    chosen = log_probabilities.gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * log_probabilities.mean(-1)
    return -(chosen * counted).sum(-1) / counted.sum(-1).clamp(min=1)


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise ValueError(f"hidden ({width}) must be a multiple of heads ({heads})")
