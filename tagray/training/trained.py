"""Stages that train a model and apply it, from which multi-step methods are chained."""

from dataclasses import dataclass, field

import numpy as np

from tagray.data.splits import Supervision
from tagray.devices import default_device
from tagray.errors import TagrayError
from tagray.lm.checkpoint import Checkpoint
from tagray.stages.context import Context
from tagray.stages.fitted import Fitted
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.training import loop
from tagray.training.checkpoints import Checkpointer
from tagray.training.evaluation import for_each_node
from tagray.training.method import IGNORED, Method, TrainConfig
from tagray.training.schedule import Schedule
from tagray.training.tensors import GraphTensors, Inputs


@dataclass(frozen=True, eq=False)
class _WithModel(Stage):
    trains = True

    method: type[Method]
    config: TrainConfig
    inputs: Inputs

    @property
    def dependencies(self) -> list[Stage]:
        return [*super().dependencies, *self.inputs.stages]

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.inputs.lm

    def _open(self, cache: StageCache) -> GraphTensors:
        return GraphTensors(self.inputs, cache, default_device(), sparse=self.method.sparse_input)


@dataclass(frozen=True, eq=False)
class Trained(_WithModel, Fitted):
    """A model's weights, at its best epoch if there are validation labels, or else at its last."""

    title = "fine-tuning"

    seed: int
    supervision: Supervision | None
    """Part of the key, so that no other split can be served these weights."""
    on_all_nodes: bool
    """Whether its targets are among its inputs. It then gets no training labels."""
    loop_version: int = field(default_factory=lambda: loop.VERSION)

    @property
    def sees_labels(self) -> bool:
        return self.supervision is not None

    def write(self, out: StageFolder, cache: StageCache) -> None:
        graph, known = self._open(cache), self.supervision
        if known is None or self.on_all_nodes:
            nodes, labels = np.arange(graph.num_nodes), np.full(graph.num_nodes, IGNORED)
        else:
            nodes, labels = known.train, known.train_labels
        schedule = Schedule(self.seed, nodes, labels, graph.num_nodes, self.config.batch_size)
        executor = loop.new_executor(self.method, self.config, graph, [schedule], stacked=False)
        checkpoints = Checkpointer(cache.checkpoint_file(self))
        if known is None or not len(known.val):
            diverged = not loop.train_all_epochs(executor, checkpoints).isfinite()
        else:
            [best] = loop.fit(executor, known.val[None], known.val_labels[None], checkpoints)
            diverged = best.diverged
        if diverged:
            checkpoints.path.unlink(missing_ok=True)
            raise TagrayError(f"Training the {self.role} diverged. Lower its learning rate.")
        for name, value in executor.model.learned().items():
            out[name] = value.cpu().numpy()


@dataclass(frozen=True, eq=False)
class Applied(_WithModel):
    """A trained model's `read_out` for every node: its `logits`, and any `embedding`."""

    title = "embeddings"

    weights: Stage

    def write(self, out: StageFolder, cache: StageCache) -> None:
        graph = self._open(cache)
        model = loop.new_model(self.method, self.config, graph, seed=0)
        model.load_learned(cache[self.weights].arrays())
        for name, array in for_each_node(model, graph, model.read_out).items():
            out[name] = array


def trained_model(
    context: Context,
    role: str,
    method: type[Method],
    config: TrainConfig,
    inputs: Inputs,
    start: Stage | None = None,
    targets: dict[str, Stage] | None = None,
) -> Applied:
    """Train on the context's labels, or else on `targets`, which are tables. Then apply.

    On a new graph a saved run's weights for `role` stand in for the training.
    """
    tables = inputs.tables | (targets or {})
    taught = Inputs(inputs.adjacency, inputs.nodes, inputs.edges, tables, start, inputs.lm)
    weights = Trained(
        role, method, config, taught, context.seed, context.supervision, targets is not None
    )
    return Applied(method, config, inputs, context.fitted(weights))
