"""Running a winner again: reloaded on another graph, or refitted on all labels."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from tagray.console import console
from tagray.data.graph import UNLABELLED, TextGraph
from tagray.data.splits import Supervision, draw_split
from tagray.devices import default_device
from tagray.errors import TagrayError
from tagray.files import cache_root
from tagray.models import find_method
from tagray.stages.context import Context
from tagray.store.cache import StageCache
from tagray.store.records import Record, RunSpec
from tagray.store.runs import Arrays, RunStore, under
from tagray.training.trial import Trainer, Trial

_NO_NODES = np.empty(0, dtype=np.int64)


def reloaded_probabilities(store: RunStore, record: Record, graph: TextGraph) -> np.ndarray:
    """The saved model on `graph`. The language model reads only texts and pairs that are new."""
    spec, trained_on = record.spec, store.graph(record.spec.graph)
    saved = _saved_arrays(store, spec, trained_on)
    # The prompts and the outputs must be those that the weights were trained with.
    kept = ("classes", "class_names", "class_descriptions", "node_kind", "edge_kind")
    graph = replace(graph.unlabelled, **{name: getattr(trained_on, name) for name in kept})
    _check_like(graph, trained_on, spec)
    if trained_on.edge_texts is None:
        graph = replace(graph, edge_texts=None)
    trainer = _trainer(spec, graph, _NO_NODES, _NO_NODES, saved)
    return softmax(trainer.read_out(spec, under("model.", saved))[0]["logits"], axis=1)


def refitted_probabilities(record: Record, graph: TextGraph, train_size: int) -> np.ndarray:
    """The winner's settings, trained on every label of `graph`.

    No labels are left to stop on, so it takes as many steps as the winner had taken at its best.
    That also keeps its logits on the scale that the winner's temperature was fitted to.
    """
    spec, labelled = record.spec, np.flatnonzero(graph.labels != UNLABELLED)
    if not len(labelled):
        raise TagrayError(f"{graph.name} has no labels to refit on. Leave out --refit.")
    trainer = _trainer(spec, graph, labelled, _NO_NODES)
    schedule = trainer.schedule(spec, labelled)
    scale = replace(schedule, nodes=np.empty(train_size)).steps / schedule.steps
    # The learning rate's schedule shrinks alike.
    epochs = {"epochs": max(1, round(scale * trainer.trial.config.epochs))}
    trainer.trial = replace(trainer.trial, config=trainer.trial.config.model_copy(update=epochs))
    executor = trainer.executor([schedule])
    for epoch in range(max(1, round(scale * (record.best_epoch or 1)))):
        executor.train_epoch(epoch)
    weights = {name: value.cpu() for name, value in executor.model.learned().items()}
    del executor  # Two language models may not fit.
    logits = trainer.read_out(spec, weights)[0]["logits"]
    if not np.isfinite(logits).all():
        raise TagrayError(f"Refitting {spec.model} diverged. Leave out --refit, or lower its lr.")
    return softmax(logits, axis=1)


def _trainer(
    spec: RunSpec, graph: TextGraph, train: np.ndarray, val: np.ndarray, saved: Arrays | None = None
) -> Trainer:
    method = find_method(spec.source or spec.model)
    if method.version != spec.model_version:
        raise TagrayError(f"{spec.model} has changed since this study. Start the study again.")
    config = method.for_training(method.Config(**spec.params))
    context = Context(graph.unlabelled, spec.text, restored=saved)
    supervision = Supervision.of(graph, train, val)
    inputs = method.inputs(
        config, context.of_run(method.inputs_depend_on(config), spec.seed, supervision)
    )
    if saved is not None:
        inputs = replace(inputs, pretrained=None)
    cache = StageCache(cache_root())
    if inputs.lm:
        inputs.lm.fetch()
    cache.build(inputs.stages, on_gpu=default_device().type == "cuda")
    return Trainer(Trial(method, config, graph, inputs, [spec]), cache, "plain")


def _saved_arrays(store: RunStore, spec: RunSpec, trained_on: TextGraph) -> Arrays:
    if not store.weight_files(spec.run_id):
        console.print(
            f"Run {spec.run_id} lost in its first study, so its weights are trained again."
        )
        split = draw_split(trained_on, spec.split, spec.seed).at(spec.ratio)
        trainer = _trainer(spec, trained_on, split.train, split.val)
        [outcome] = trainer.fit([spec])
        store.add_weights(spec.run_id, trainer.saved(outcome.best), trainer.fitted)
    return store.weights(spec.run_id)


def _check_like(graph: TextGraph, trained_on: TextGraph, spec: RunSpec) -> None:
    if spec.text.features in ("given", "file") and trained_on.features is not None:
        width = trained_on.features.shape[1]
        if graph.features is None or graph.features.shape[1] != width:
            raise TagrayError(
                f"{spec.model} was trained on given vectors of width {width}, which {graph.name} "
                "lacks. Add --features FILE.npy."
            )
    read_edge_texts = spec.params.get("edge_text") and spec.text.writer is None
    if read_edge_texts and trained_on.edge_texts and len(graph.edges) and not graph.edge_texts:
        raise TagrayError(
            f"{spec.model} was trained on edges with texts, which {graph.name} lacks."
        )
