"""The training loop of every method, whichever executor runs its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tagray.training.capture import Captured
from tagray.training.checkpoints import Checkpointer, History
from tagray.training.executor import Executor
from tagray.training.method import Method, TrainConfig
from tagray.training.plain import PlainExecutor
from tagray.training.schedule import Schedule
from tagray.training.scores import SCORES, scores
from tagray.training.stacked import StackedExecutor
from tagray.training.tensors import GraphTensors
from tagray.training.text_method import TextMethod

VERSION = 1
"""Part of every run's id. Raise it when the golden losses in the tests change."""


Prunes = Callable[[History], bool]
"""Given the scores of each epoch so far, whether a search gives up on the run."""


@dataclass(frozen=True)
class Fit:
    """One run at its best epoch."""

    weights: dict[str, Tensor]
    curves: dict[str, np.ndarray]
    """train_loss and each validation score, an entry per epoch."""
    best_epoch: int
    diverged: bool
    pruned: bool


class EarlyStopper:
    """Holds the validation labels, and each run's best weights up to the epoch it stops at."""

    def __init__(self, executor: Executor, nodes: np.ndarray, labels: np.ndarray) -> None:
        self.config: TrainConfig = executor.model.config
        self.evaluate = executor.evaluator(nodes)
        self.labels = torch.from_numpy(labels).to(executor.graph.device)
        self.live_weights = executor.weights
        self.best_weights = {name: value.clone() for name, value in executor.weights.items()}
        self.best_score = self.labels.new_full((len(nodes),), -torch.inf, dtype=torch.float64)
        self.best_loss = -self.best_score
        self.best_epoch = self.labels.new_zeros(len(nodes))
        self.epochs = torch.zeros_like(self.best_epoch)
        self.running = torch.ones_like(self.best_epoch, dtype=torch.bool)
        self.diverged = ~self.running
        self.history: list[dict[str, Tensor]] = []
        self.judge = Captured(self._judge, executor.captures)

    def update(self, train_loss: Tensor) -> None:
        val = zip(SCORES, self.judge(None, train_loss), strict=True)
        self.history.append({"train_loss": train_loss} | {f"val_{k}": v for k, v in val})

    def _judge(self, _: None, train_loss: Tensor) -> Tensor:
        val = scores(self.evaluate(), self.labels)
        loss, stop_on = val["loss"], self.config.stop_on
        score = -loss if stop_on == "loss" else val[stop_on.replace("-", "_")]
        self.epochs += self.running
        self.diverged |= self.running & ~(train_loss + loss).isfinite()
        self.running &= ~self.diverged

        tie_won = (score == self.best_score) & (loss < self.best_loss)
        improved = self.running & ((score > self.best_score) | tie_won)
        # In place, since the checkpointer holds these tensors.
        torch.where(improved, score, self.best_score, out=self.best_score)
        torch.where(improved, loss, self.best_loss, out=self.best_loss)
        torch.where(improved, self.epochs, self.best_epoch, out=self.best_epoch)
        for name, best in self.best_weights.items():
            runs = improved.view(-1, *[1] * (best.dim() - 1)).to(best.device)
            torch.where(runs, self.live_weights[name], best, out=best)
        self.running &= self.epochs - self.best_epoch < self.config.patience
        return torch.stack([val[name] for name in SCORES])

    @property
    def state(self) -> dict[str, Tensor]:
        counters = ("best_score", "best_loss", "best_epoch", "epochs", "running", "diverged")
        best = {f"best.{name}": value for name, value in self.best_weights.items()}
        return best | {name: getattr(self, name) for name in counters}

    def restore_best(self) -> None:
        for name, best in self.best_weights.items():
            self.live_weights[name].copy_(best)

    def fits(self, pruned: bool) -> list[Fit]:
        """Each tensor leaves the device once, for all the runs."""
        history, weights = self.history, {k: v.cpu() for k, v in self.best_weights.items()}
        curves = {k: torch.stack([e[k] for e in history], 1).cpu().numpy() for k in history[0]}
        ends = (counter.tolist() for counter in (self.epochs, self.best_epoch, self.diverged))
        return [
            Fit(
                weights={name: value[run] for name, value in weights.items()},
                curves={name: curve[run, :epochs] for name, curve in curves.items()},
                best_epoch=best_epoch,
                diverged=diverged,
                pruned=pruned,
            )
            for run, (epochs, best_epoch, diverged) in enumerate(zip(*ends, strict=True))
        ]


def fit(
    executor: Executor,
    val_nodes: np.ndarray,
    val_labels: np.ndarray,
    checkpoints: Checkpointer | None = None,
    prunes: Prunes | None = None,
) -> list[Fit]:
    """Train until each run has stopped, and leave it at its best. val_*: [runs, count]."""
    stopper = EarlyStopper(executor, val_nodes, val_labels)
    if checkpoints:
        checkpoints.attach(executor, stopper.history, stopper.state)
    epochs, pruned = executor.model.config.epochs, False
    for epoch in range(len(stopper.history), epochs):
        stopper.update(executor.train_epoch(epoch))
        if epoch + 1 == epochs or not stopper.running.any():
            break
        if pruned := bool(prunes and prunes(stopper.history)):
            break
        executor.after_step()
    stopper.restore_best()
    return stopper.fits(pruned)


def train_all_epochs(executor: Executor, checkpoints: Checkpointer) -> Tensor:
    """Train without validation, and return the last epoch's loss."""
    history: History = []
    checkpoints.attach(executor, history, {})
    for epoch in range(len(history), executor.model.config.epochs):
        history.append({"loss": executor.train_epoch(epoch)})
        executor.after_step()
    return history[-1]["loss"]


def new_model(method: type[Method], config: TrainConfig, graph: GraphTensors, seed: int) -> Method:
    """Initialised on the CPU, so that a seed gives the same weights on every device."""
    torch.manual_seed(seed)
    model = method(config, graph.sizes)
    model.load_learned(graph.pretrained)
    return model.place(graph.device, graph.dtype)


def new_executor(
    method: type[Method],
    config: TrainConfig,
    graph: GraphTensors,
    schedules: Sequence[Schedule],
    stacked: bool,
) -> Executor:
    models = [new_model(method, config, graph, schedule.seed) for schedule in schedules]
    if stacked:
        return StackedExecutor(models, graph, schedules)
    [model], [schedule] = models, schedules
    if isinstance(model, TextMethod):
        from tagray.training.fine_tuning import FineTuningExecutor  # accelerate is slow to import.

        return FineTuningExecutor(model, graph, schedule)
    return PlainExecutor(model, graph, schedule)
