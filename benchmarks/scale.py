"""One epoch of six methods on generated graphs of a tenth of ogbn-arxiv's size, and of all of it.

Each line is a fresh process that reads the CSV files, splits, builds what stages it lacks, and
trains epochs with validation for 15 s or at least once. The language model has random weights,
and is 384 wide.

    python benchmarks/scale.py [--nodes N] [METHOD ...]
"""

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from generated import generated_graph, random_model, write_folder
from harness import CACHE, Setting, clocked, prepared

from tagray.devices import PeakMemory, host_peak_mb
from tagray.training.loop import EarlyStopper
from tagray.training.trial import Trainer

METHODS = ("gcn", "gat", "sage", "hybrid", "engine", "sheaformer")
NODES, EDGES, CLASSES, WIDTH = 169_343, 1_200_000, 40, 384
_REPEAT_FOR_S = 15


def write(folder: Path, nodes: int) -> None:
    graph = generated_graph(nodes, nodes * EDGES // NODES, CLASSES)
    write_folder(graph, folder)
    degree = np.bincount(graph.edges.ravel()).max()
    print(f"{nodes:,} nodes, {len(graph.edges):,} edges, degrees up to {degree:,}", flush=True)


def measure(method: str, folder: Path, lm: str) -> tuple[float, float, float, float]:
    """Seconds before the epoch and for it, and gigabytes for the epoch and at the peak."""
    grid = {"pretrain_epochs": 0} if method == "sheaformer" else {}
    fields = {"models": method, "datasets": folder, "lms": lm, "features": lm, "seeds": [0]}
    ready_s, [trial] = clocked(lambda: prepared(Setting(folder, "", False), 1, grid, **fields))
    peak_before = host_peak_mb() / 2**10
    trainer, [run] = Trainer(trial, CACHE), trial.runs
    split = trainer.split(run)
    executor = trainer.executor([trainer.schedule(run, split.train)])
    held, memory = psutil.Process().memory_info().rss / 2**30, PeakMemory(trainer.tensors.device)
    val = split.val[None], trial.graph.labels[split.val][None]
    stopper, times = EarlyStopper(executor, *val), []
    while sum(times) < _REPEAT_FOR_S:  # A process's first epoch also pays for fresh memory.
        times.append(clocked(lambda: stopper.update(executor.train_epoch(len(times))))[0])
    epoch_s = median(times)
    peak = memory.megabytes() / 2**10
    return (
        ready_s,
        epoch_s,
        peak - held * (trainer.tensors.device.type == "cpu"),
        max(host_peak_mb() / 2**10, peak_before),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=METHODS)
    parser.add_argument("--nodes", type=int, default=NODES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TAGRAY_CACHE"] = f"{scratch}/cache"
        lm = random_model(Path(scratch, "lm"), "llama", WIDTH, 6)
        folders = Path(scratch, "tenth"), Path(scratch, "whole")
        write(folders[0], args.nodes // 10)
        write(folders[1], args.nodes)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for method in args.methods:
                small, large = (pool.apply(measure, (method, folder, lm)) for folder in folders)
                print(
                    f"{method:11} reading and stages {large[0]:.0f} s, peak {large[3]:.1f} GiB; "
                    f"epoch {small[1]:.2f} to {large[1]:.1f} s ({large[1] / small[1]:.1f}x), "
                    f"{small[2]:.2f} to {large[2]:.2f} GiB ({large[2] / small[2]:.1f}x)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
