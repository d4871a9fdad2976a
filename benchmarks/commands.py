"""Whole commands, from start to exit, with an empty cache, store and MLflow database."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from generated import write_folder
from harness import Agreement, Result, Setting, clocked
from pyg_loop import GRID

from tagray import load_graph
from tagray.data.graph import TextGraph
from tagray.data.splits import draw_split
from tagray.store.runs import RunStore

HERE = Path(__file__).resolve().parent


def gcn_grid(setting: Setting) -> Iterator[Result]:
    epochs, seeds = (15, 1) if setting.toy else (100, 5)
    _write(setting.cora(), setting)
    ours_s, ours = _tagray(setting, epochs, GRID, seeds=range(seeds))
    theirs_s, printed = clocked(run_python, setting, HERE / "pyg_loop.py", "graph", epochs, seeds)
    agreement = Agreement.of_accuracy(ours, float(printed), setting.toy)
    yield Result(
        f"{6 * seeds} runs of {epochs} epochs", "a PyG loop", 3, ours_s, theirs_s, agreement
    )


def short_runs(setting: Setting) -> Iterator[Result]:
    grid = {"lr": [0.01, 0.02, 0.03], "weight_decay": [5e-5, 1e-4, 5e-4]}
    draws, epochs = {"seed": [0, 1, 2, 3, 4], "ratio": [0.1, 0.2, 0.3, 0.6]}, 20
    if setting.toy:
        grid, draws = {"lr": [0.03], "weight_decay": [5e-4]}, {"seed": [0, 1], "ratio": [0.6]}
    _write(setting.cora() if setting.toy else load_graph("scipy"), setting)
    ours_s, ours = _tagray(setting, epochs, grid, seeds=draws["seed"], ratios=draws["ratio"])
    space = json.dumps(grid | draws)
    theirs_s, printed = clocked(run_python, setting, HERE / "stock_tune.py", "graph", epochs, space)
    agreement = Agreement.of_accuracy(ours, float(printed.split()[-1]), setting.toy)
    runs = np.prod([len(values) for values in (grid | draws).values()])
    yield Result(f"{runs} runs of {epochs} epochs", "stock Tune", 10, ours_s, theirs_s, agreement)


def _write(graph: TextGraph, setting: Setting) -> None:
    """With the splits, so that both sides use the same."""
    write_folder(graph, setting.folder / "graph")
    splits = [draw_split(graph, "random", seed) for seed in range(5)]
    np.save(setting.folder / "graph/orders.npy", [[*s.train, *s.val, *s.test] for s in splits])


def _tagray(setting: Setting, epochs: int, grid: Any, **draws: Any) -> tuple[float, float]:
    axes = grid | {"epochs": [epochs], "patience": [epochs], "stop_on": ["accuracy"]}
    options = [f"--set={key}={','.join(map(str, values))}" for key, values in axes.items()]
    options += [f"--{key}={','.join(map(str, values))}" for key, values in draws.items()]
    command = "-m", "tagray", "run", "--model=gcn", "--dataset=graph", *options
    seconds, _ = clocked(run_python, setting, *command)
    records = RunStore.existing(setting.folder / "results").records().values()
    return seconds, mean(record.scores["val_accuracy"] for record in records)


def run_python(setting: Setting, *arguments: Any) -> str:
    environment = {"TAGRAY_CACHE": str(setting.folder / "cache"), "TAGRAY_CLUSTER": "none"}
    environment |= {"MLFLOW_TRACKING_URI": "", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=setting.folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout
