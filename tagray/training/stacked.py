"""The stacked executor: runs of equal shape and step count, trained as one model.

A graph model is too small to fill a GPU, so a step's time goes on launching kernels. Stacking
shares those launches among the runs, and a CUDA graph removes most of the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from tagray.training.batch import Batch
from tagray.training.capture import Captured
from tagray.training.executor import Executor
from tagray.training.fields import PADDING, Counts, Field, StableWidths
from tagray.training.method import Method
from tagray.training.schedule import Schedule
from tagray.training.tensors import GraphTensors

_STEPS_AT_ONCE = 64
_COPIES_OF_WEIGHTS = 5
"""They themselves, their gradients, Adam's two moments and the best epoch's."""
_COPIES_OF_ACTIVATIONS = 3
"""The backward pass and the evaluation need room too."""


class StackedExecutor(Executor):
    def __init__(
        self, models: Sequence[Method], graph: GraphTensors, schedules: Sequence[Schedule]
    ) -> None:
        super().__init__(models[0], graph, schedules)
        parameters, buffers = stack_module_state(list(models))
        self.state = {f"method.{name}": value for name, value in (parameters | buffers).items()}
        self.weights = {
            name: self.state[f"method.{name}"].detach() for name in self.model.state_dict()
        }
        self.parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self.captures = graph.device.type == "cuda"
        self.optimizer = self._optimizer(self.parameters)
        self.entry = _Entry(self.model)
        self.widths = StableWidths()
        self.step = Captured(self._step, self.captures)
        if self.whole_graph:
            self.labels = torch.cat([s.whole_graph_labels for s in schedules]).to(graph.device)

    def train_epoch(self, number: int) -> Tensor:
        self.model.train()
        if self.whole_graph:
            noise = torch.cat([schedule.epoch(number).noise for schedule in self.schedules])
            return self.step(None, self.labels, noise.to(self.graph.device))
        epochs = [schedule.epoch(number) for schedule in self.schedules]
        outputs, labels, noise = (torch.stack(part, dim=1) for part in zip(*epochs, strict=True))
        labels, noise = labels.to(self.graph.device), noise.to(self.graph.device)
        losses, runs = [], len(self.schedules)
        for first in range(0, len(outputs), _STEPS_AT_ONCE):
            steps = slice(first, first + _STEPS_AT_ONCE)
            rows = outputs[steps].flatten(0, 1).to(self.graph.device)
            fields = self.model.fields(self.graph, rows, noise[steps].flatten(), self.widths)
            for step, row in enumerate(range(0, len(rows), runs), start=first):
                field = fields[row : row + runs]
                losses.append(self.step(field.counts, labels[step], noise[step], *field.tensors))
        return torch.stack(losses).mean(0)

    def forward(self, field: Field | None) -> Tensor:
        return self._each_run(field.counts, field.tensors) if field else self._each_run(None, ())

    def _step(self, counts: Counts | None, labels: Tensor, noise: Tensor, *field: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        losses = self._each_run(counts, field, labels, noise)
        losses.sum().backward()
        if (limit := self.model.config.max_grad_norm) is not None:
            _clip_each_run([p.grad for p in self.parameters.values() if p.grad is not None], limit)
        self.optimizer.step()
        return losses.detach()

    def _each_run(
        self, counts: Counts | None, field: tuple[Tensor, ...], *labels_and_noise: Tensor
    ) -> Tensor:
        def one_run(
            state: dict[str, Tensor],
            tensors: Any,
            labels: Tensor | None = None,
            noise: Tensor | None = None,
        ) -> Tensor:
            own_field = Field(*tensors + counts) if counts else None
            batch = Batch(self.graph, self.model.hops, own_field, noise)
            return functional_call(self.entry, state, (batch, labels))

        # Any other randomness would differ from the plain run's, so vmap is told to refuse it.
        return vmap(one_run, randomness="error")(self.state, field, *labels_and_noise)


def bytes_per_run(model: Method, graph: GraphTensors, schedule: Schedule) -> int:
    """About what a run adds to a stack: its weights, and what a step keeps for its gradients."""
    outputs, labels, noise = (part[0].to(graph.device) for part in schedule.epoch(0))
    real, kept = outputs != PADDING, {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.loss(model.training_batch(graph, outputs[real], noise), labels[real])
    weights = sum(weight.nbytes for weight in model.state_dict().values())
    return _COPIES_OF_WEIGHTS * weights + _COPIES_OF_ACTIVATIONS * sum(kept.values())


class _Entry(nn.Module):
    """`functional_call` reaches only `forward`, and training needs the method's `loss`."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(self, batch: Batch, labels: Tensor | None) -> Tensor:
        return self.method(batch) if labels is None else self.method.loss(batch, labels)


def _clip_each_run(gradients: list[Tensor], limit: float) -> None:
    """torch's own clipping takes one norm, which would spread one run's NaN to them all."""
    squares = [gradient.reshape(len(gradient), -1).square().sum(1) for gradient in gradients]
    factor = (limit / (torch.stack(squares).sum(0).sqrt() + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor.view(-1, *[1] * (gradient.dim() - 1)))
