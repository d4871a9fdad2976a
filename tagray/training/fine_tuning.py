"""The executor for methods that back-propagate through a language model, on accelerate."""

import os
from collections.abc import Callable
from math import cos, pi
from unittest.mock import patch

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor

from tagray.devices import compute_dtype, is_out_of_memory
from tagray.lm.batching import by_length
from tagray.training.evaluation import for_each_node
from tagray.training.fields import PADDING
from tagray.training.plain import PlainExecutor
from tagray.training.schedule import Schedule
from tagray.training.tensors import GraphTensors
from tagray.training.text_method import FineTuneConfig, TextMethod


class FineTuningExecutor(PlainExecutor):
    """Cuts each batch into micro-batches of like length, and accumulates their gradients.

    Out of memory, it halves the micro-batches, and then turns on gradient checkpointing. Neither
    changes which nodes make up a step.
    """

    model: TextMethod

    def __init__(self, model: TextMethod, graph: GraphTensors, schedule: Schedule) -> None:
        super().__init__(model, graph, schedule)
        self.accelerator = _accelerator(compute_dtype(model.checkpoint.precision))
        self.prepared = self.accelerator.prepare(self.optimizer)
        # An epoch may take hours, so a checkpoint can fall within one.
        self.progress = {"step": torch.tensor(0), "loss": torch.zeros((), device=graph.device)}
        self.most_tokens = torch.inf
        self.recomputes = model.config.gradient_checkpointing
        if self.recomputes:
            model.checkpoint_gradients()

    def train_epoch(self, number: int) -> Tensor:
        config, steps = self.model.train().config, self.schedules[0].steps
        outputs, labels, noise = (p.to(self.graph.device) for p in self.schedules[0].epoch(number))
        for step in range(int(self.progress["step"]), steps):
            lr = learning_rate(config, number * steps + step, config.epochs * steps)
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group["lr_factor"]
            real = outputs[step] != PADDING
            loss = self._gradients(outputs[step, real], labels[step, real], noise[step])
            if config.max_grad_norm is not None:
                self.accelerator.clip_grad_norm_(self.parameters.values(), config.max_grad_norm)
            self.prepared.step()
            self.progress["loss"] += loss / steps
            self.progress["step"] += 1
            self.after_step()
        mean = self.progress["loss"].clone()
        for value in self.progress.values():
            value.zero_()
        return mean[None]

    def evaluator(self, nodes: np.ndarray) -> Callable[[], Tensor]:
        def logits() -> Tensor:
            model, graph = self.model, self.graph
            found = for_each_node(model, graph, lambda batch: {"logits": model(batch)}, nodes[0])
            return torch.from_numpy(found["logits"])[None].to(graph.device)

        return logits

    def _gradients(self, outputs: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        lengths, budget = self.model.loads(self.graph, outputs)
        while True:
            # From the start, since a backward pass that failed has added part of its gradients.
            self.optimizer.zero_grad()
            total = torch.zeros((), device=self.graph.device)
            try:
                for rows in by_length(lengths, int(min(budget, self.most_tokens))):
                    share = len(rows) / len(outputs)
                    total += self._backward(outputs[rows], labels[rows], noise, share)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or (len(rows) == 1 and self.recomputes):
                    raise
                if len(rows) == 1:
                    self.recomputes = True
                    self.model.checkpoint_gradients()
                else:
                    self.most_tokens = len(rows) * lengths[rows[0]] // 2
            else:
                return total

    def _backward(self, outputs: Tensor, labels: Tensor, noise: Tensor, share: float) -> Tensor:
        with self.model.autocast():
            loss = share * self.model.loss(self.model.batch(self.graph, outputs, noise), labels)
        self.accelerator.backward(loss)
        return loss.detach()


def learning_rate(config: FineTuneConfig, step: int, steps: int) -> float:
    """Never zero, since a run on few labels may have only a handful of steps."""
    rising = int(config.warmup * steps)
    if step < rising:
        return config.lr * (step + 1) / (rising + 1)
    done = min(step - rising, steps - rising - 1) / (steps - rising)
    factor = {"linear": 1 - done, "cosine": (1 + cos(pi * done)) / 2, "none": 1}
    return config.lr * factor[config.lr_decay]


def _accelerator(dtype: torch.dtype) -> Accelerator:
    # Its state is one per process, and a worker's trials may differ in precision.
    AcceleratorState._reset_state(reset_partial_state=True)
    # Under srun it would take the job's other tasks for its peers, and wait for them.
    with patch.dict(os.environ, PMI_SIZE="1", LOCAL_RANK="-1"):
        return Accelerator(
            mixed_precision={torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype, "no"),
            cpu=not torch.cuda.is_available(),
            device_placement=False,
        )
