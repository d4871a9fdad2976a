"""Times the training of SheaFormer's grid beside a whole-graph plain loop.

Both sides train the same model from the same pre-trained weights, for the same epochs with
validation after each, and then predict every node. It needs neither Ray nor MLflow.

    python benchmarks/sheaformer_training.py --dataset cora --ratios 0.1,0.6 --epochs 3
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import mean

import torch
import torch.nn.functional as F

from tagray import Study
from tagray.data.splits import draw_split
from tagray.devices import default_device, device_name
from tagray.files import cache_root
from tagray.models.sheaformer.adapter import standardised
from tagray.store.cache import StageCache
from tagray.store.runs import RunStore
from tagray.sweep.axes import parse_axes
from tagray.sweep.plan import plan_study
from tagray.training.batch import Batch
from tagray.training.loop import new_model
from tagray.training.tensors import GraphTensors
from tagray.training.trial import Trial, run_trial

CACHE = StageCache(cache_root())
Train = Callable[[Trial], list[float]]


def with_tagray(trial: Trial) -> list[float]:
    """Each run's validation accuracy. The time includes writing the run store."""
    with tempfile.TemporaryDirectory() as folder:
        store = RunStore.at(folder)
        list(run_trial(trial, CACHE, store))
        return [record.scores["val_accuracy"] for record in store.records().values()]


def with_plain_loop(trial: Trial) -> list[float]:
    """Each step runs the sheaf over the whole graph, and the fusion over the batch alone."""
    torch.backends.cuda.matmul.allow_tf32 = True
    config, graph = trial.config, GraphTensors(trial.inputs, CACHE, default_device())
    whole = Batch(graph, config.num_layers, None)
    labels = torch.tensor(trial.graph.labels, device=graph.device)

    def logits(model: torch.nn.Module, nodes: torch.Tensor) -> torch.Tensor:
        adapter = model.adapter
        x = adapter.node_in(F.dropout(graph.nodes["x"], config.dropout, model.training))
        x = x.unflatten(1, (config.stalk, -1))
        edge_attr = config.edge_scale * whole.edge("relation", adapter.edge_in)
        for layer, block in zip(adapter.layers, whole.blocks, strict=True):
            x = layer(x, edge_attr, block)
        h = adapter.widened(x[nodes])
        z = config.prompt_scale * graph.nodes["prompted"][nodes]
        return model.head(standardised(adapter.fuse(h, z)))

    accuracies = []
    for run in trial.runs:
        split = draw_split(trial.graph, run.split, run.seed).at(run.ratio)
        train, val = (torch.tensor(n, device=graph.device) for n in (split.train, split.val))
        model, best = new_model(trial.method, config, graph, run.seed), 0.0
        optimizer = torch.optim.AdamW(
            model.parameters(), config.lr, weight_decay=config.weight_decay, fused=True
        )
        for _ in range(config.epochs):
            model.train()
            for batch in train[torch.randperm(len(train))].split(config.batch_size):
                optimizer.zero_grad()
                smoothing = config.label_smoothing
                F.cross_entropy(
                    logits(model, batch), labels[batch], label_smoothing=smoothing
                ).backward()
                optimizer.step()
            with torch.no_grad():
                right = logits(model.eval(), val).argmax(1) == labels[val]
                best = max(best, right.float().mean().item())
        with torch.no_grad():
            logits(model, whole.nodes).softmax(1).cpu()
        accuracies.append(best)
    return accuracies


def timed(train: Train, trials: list[Trial], processes: int, threads: int) -> tuple[float, float]:
    """Seconds and mean validation accuracy. Imports are done before the clock starts."""
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(processes + 1)
    with context.Pool(processes, partial(warm_up, train, trials[-1], threads, ready)) as pool:
        ready.wait()
        started = time.perf_counter()
        accuracies = pool.map(train, trials, chunksize=1)
        return time.perf_counter() - started, mean(a for each in accuracies for a in each)


def warm_up(train: Train, trial: Trial, threads: int, ready: "multiprocessing.Barrier") -> None:
    torch.set_num_threads(threads)
    train(replace(trial, runs=trial.runs[:1], config=trial.config.model_copy(update={"epochs": 1})))
    ready.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="scipy")
    parser.add_argument("--lm", action="append", default=[])
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--ratios", default="0.1,0.2,0.3,0.6")
    parser.add_argument("--epochs", default="3")
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()

    grid = parse_axes([*args.set, f"epochs={args.epochs}", f"patience={args.epochs}"])
    study = Study(
        models="sheaformer",
        datasets=args.dataset,
        lms=args.lm,
        seeds=args.seeds.split(","),
        ratios=args.ratios.split(","),
        grid=grid,
        tune=True,
    )
    trials = sorted(plan_study(study).work.trials, key=lambda trial: trial.config.batch_size)
    on_gpu, cores = default_device().type == "cuda", os.cpu_count()
    CACHE.build([s for trial in trials for s in trial.inputs.stages], on_gpu)
    ours, side_by_side = (4, 8) if on_gpu else (cores, cores)

    print(
        f"{sum(len(t.runs) for t in trials)} runs, {device_name(default_device())}, {cores} cores"
    )
    fastest = None
    for name, train, processes, threads in (
        ("tagray", with_tagray, ours, 1),
        ("plain loop", with_plain_loop, 1, cores),
        (f"{side_by_side} plain loops at once", with_plain_loop, side_by_side, 1),
    ):
        seconds, accuracy = timed(train, trials, processes, threads)
        fastest = fastest or seconds
        print(f"{name:24}{seconds:8.1f} s{seconds / fastest:6.1f}x   validation {accuracy:.1%}")


if __name__ == "__main__":
    main()
