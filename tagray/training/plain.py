"""The plain executor: one run, one ordinary step after another. It is the reference."""

import torch
from torch import Tensor

from tagray.training.batch import Batch
from tagray.training.executor import Executor
from tagray.training.fields import PADDING, Field
from tagray.training.method import Method
from tagray.training.schedule import Schedule
from tagray.training.tensors import GraphTensors


class PlainExecutor(Executor):
    def __init__(self, model: Method, graph: GraphTensors, schedule: Schedule) -> None:
        super().__init__(model, graph, [schedule])
        self.weights = {name: value[None] for name, value in model.learned().items()}
        self.parameters: dict[str, Tensor] = {
            name: p for name, p in model.named_parameters() if p.requires_grad
        }
        self.optimizer = self._optimizer(self.parameters)

    def forward(self, field: Field | None) -> Tensor:
        return self.model(Batch(self.graph, self.model.hops, field and field[0]))[None]

    def train_epoch(self, number: int) -> Tensor:
        model, graph = self.model.train(), self.graph
        epoch = (part.to(graph.device) for part in self.schedules[0].epoch(number))
        losses = []
        for outputs, labels, noise in zip(*epoch, strict=True):
            real = outputs != PADDING
            self.optimizer.zero_grad()
            loss = model.loss(model.training_batch(graph, outputs[real], noise), labels[real])
            loss.backward()
            if (limit := model.config.max_grad_norm) is not None:
                torch.nn.utils.clip_grad_norm_(self.parameters.values(), limit)
            self.optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()[None]
