"""The base of the methods whose training passes through a language model."""

from contextlib import AbstractContextManager
from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.devices import compute_dtype
from tagray.training.method import Method, Probability, StopOn, TrainConfig
from tagray.training.tensors import GraphTensors, Sizes

# Where a step is fastest. Running out of memory lowers it.
_TOKEN_BUDGET = {"cpu": 1024, "cuda": 16_384}


class FineTuneConfig(TrainConfig):
    lr: PositiveFloat = 5e-5
    weight_decay: NonNegativeFloat = 0.01
    batch_size: PositiveInt = 32
    """Nodes per optimiser step, however many micro-batches they need."""
    epochs: PositiveInt = 4
    stop_on: StopOn = "accuracy"
    max_grad_norm: PositiveFloat | None = 1.0
    warmup: Probability = 0.1
    """The share of all steps over which the learning rate rises."""
    lr_decay: Literal["linear", "cosine", "none"] = "linear"
    gradient_checkpointing: bool = False


class TextMethod(Method):
    """Its loss must be a plain mean over a batch's outputs, so that micro-batches add up to it."""

    gpu_share = 1
    decoupled_weight_decay = True

    language_model: Any
    """The transformers model, which is loaded on its device. Only what learns of it is kept."""

    def __init__(self, config: FineTuneConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        assert sizes.lm is not None
        self.checkpoint = sizes.lm

    def lengths(self, graph: GraphTensors, outputs: Tensor) -> Tensor:
        """How many tokens the language model reads for each output."""
        return graph.tables["tokens"]["offsets"].diff()[outputs]

    def loads(self, graph: GraphTensors, outputs: Tensor) -> tuple[list[int], int]:
        return self.lengths(graph, outputs).tolist(), _TOKEN_BUDGET[graph.device.type]

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = compute_dtype(self.checkpoint.precision)
        model = self.language_model
        # DeBERTa's first version masks its scores with a float32 constant, which overflows 16 bits.
        overflows = model.config.model_type == "deberta" and model.dtype == torch.float32
        return torch.autocast(model.device.type, dtype, dtype != torch.float32 and not overflows)

    def place(self, device: torch.device, dtype: torch.dtype) -> Self:
        for child in self.children():
            if child is not self.language_model:
                child.to(device)
        return self

    def learned(self) -> dict[str, Tensor]:
        return {name: p.detach() for name, p in self.named_parameters() if p.requires_grad}

    def decays(self, parameter: str) -> bool:
        return self.get_parameter(parameter).dim() > 1

    def checkpoint_gradients(self) -> None:
        """Recompute each layer in the backward pass, in place of keeping its activations."""
        if self.language_model.supports_gradient_checkpointing:  # MPNet, for one, does not.
            self.language_model.gradient_checkpointing_enable({"use_reentrant": False})


def zeroed(layer: nn.Linear) -> nn.Linear:
    """A head that starts at zero, so that a small learning rate need not undo a random one."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
