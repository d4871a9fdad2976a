"""Saving a fit as it goes, so that a worker's end costs a minute and not the run."""

import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import proxy

import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file
from torch import Tensor

from tagray.files import write_arrays
from tagray.store.runs import under
from tagray.training.executor import Executor

SAVE_EVERY_S = 60.0
Tensors = dict[str, Tensor]
History = list[Tensors]


@dataclass
class Checkpointer:
    """Keeps an executor's state, a `history` with an entry per epoch, and `more` tensors.

    Batch order and dropout follow from the epoch's number, so they need no saving.
    """

    path: Path
    saved_at: float = field(default_factory=time.monotonic)
    took_s: float = 0

    def attach(self, executor: Executor, history: History, more: Tensors) -> None:
        """Continue from the last save, and let `executor.after_step` save whenever one is due."""
        self._restore(executor, history, more)
        executor.after_step = partial(self._save_if_due, proxy(executor), history, more)

    def _save_if_due(self, executor: Executor, history: History, more: Tensors) -> None:
        # A whole language model is slow to write, so it is saved less often.
        if (now := time.monotonic()) - self.saved_at < SAVE_EVERY_S * max(1, self.took_s / 3):
            return
        state = _live_state(executor, more) | {"random.cpu": torch.get_rng_state()}
        if executor.graph.device.type == "cuda":
            state["random.cuda"] = torch.cuda.get_rng_state()
        for name in history[0] if history else ():
            state[f"history.{name}"] = torch.stack([epoch[name] for epoch in history])
        for number, moments in executor.optimizer.state_dict()["state"].items():
            state |= {f"optimizer.{number}.{name}": value for name, value in moments.items()}
        write_arrays(self.path, {name: value.cpu().numpy() for name, value in state.items()})
        self.saved_at = time.monotonic()
        self.took_s = self.saved_at - now

    def _restore(self, executor: Executor, history: History, more: Tensors) -> None:
        """A missing or damaged file leaves the fit at its start."""
        try:
            saved = {name: torch.from_numpy(a) for name, a in load_file(self.path).items()}
        except FileNotFoundError, SafetensorError:
            return
        device = executor.graph.device
        for name, tensor in _live_state(executor, more).items():
            tensor.copy_(saved[name].view_as(tensor))
        curves = under("history.", saved)
        for values in zip(*(curve.to(device) for curve in curves.values()), strict=True):
            history.append(dict(zip(curves, values, strict=True)))
        optimizer = executor.optimizer.state_dict()
        for key, value in under("optimizer.", saved).items():
            number, name = key.split(".")
            optimizer["state"].setdefault(int(number), {})[name] = value
        executor.optimizer.load_state_dict(optimizer)
        torch.set_rng_state(saved["random.cpu"])
        if "random.cuda" in saved and device.type == "cuda":
            torch.cuda.set_rng_state(saved["random.cuda"])


def _live_state(executor: Executor, more: Tensors) -> Tensors:
    state = {f"weights.{name}": value for name, value in executor.weights.items()}
    return state | {f"progress.{name}": value for name, value in executor.progress.items()} | more
