"""What planning, Tune, the store and MLflow cost beside the training itself.

python benchmarks/orchestration.py [DATASET]
"""

import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import joblib
import torch
from commands import run_python
from harness import CACHE, Setting, clocked, located, prepared

from tagray import Study
from tagray.store.runs import RunStore
from tagray.sweep.plan import plan_study
from tagray.training.trial import Trainer, Trial

WORKERS, ROUNDS, TRIAL_S = joblib.cpu_count(), 6, 10


def fit(trial: Trial) -> float:
    torch.set_num_threads(1)
    return clocked(list, Trainer(trial, CACHE).fit(trial.runs))[0]


def main(setting: Setting) -> None:
    command = [sys.executable, "-m", "tagray", "--help"]
    help_s = median(clocked(subprocess.check_output, command)[0] for _ in range(5))
    print(f"--help: {help_s:.2f} s (target 0.5)")

    grid = {"lr": [0.001, 0.003, 0.01, 0.03, 0.1], "hidden": [16, 32, 64, 128, 256]}
    grid["dropout"] = [0.1, 0.2, 0.3, 0.4, 0.5]
    fields = {"datasets": setting.cora_source, "ratios": [0.1, 0.2, 0.3, 0.6]}
    study = Study(models=["mlp", "gcn"], grid=grid, out=setting.folder / "plan", **fields)
    plan_s, work = clocked(lambda: plan_study(study).pending())
    print(f"planning {work.num_runs:,} runs, with reading the graph: {plan_s:.2f} s (target 2)")

    # A trial for each run, which is the most work for Tune.
    rates = [(10 + place) / 1000 for place in range(ROUNDS * WORKERS)]
    fields = {"models": "gcn", "datasets": setting.cora_source, "seeds": [0]}
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        short = prepared(setting, 100, {"lr": rates[:WORKERS]}, **fields)
        pool.map(fit, short, 1)
        epochs = round(100 * TRIAL_S / median(pool.map(fit, short, 1)))
        trials = prepared(setting, epochs, {"lr": rates}, **fields)
        alone_s = clocked(pool.map, fit, trials, 1)[0] / ROUNDS
    options = [f"--set=lr={','.join(map(str, rates))}", f"--dataset={setting.cora_source}"]
    options += [f"--set=epochs={epochs}", f"--set=patience={epochs}", "--model=gcn", "--seeds=0"]
    whole_s, _ = clocked(run_python, setting, "-m", "tagray", "run", *options)
    records = RunStore.existing(setting.folder / "results").records().values()
    ends = sorted(record.finished_at.timestamp() for record in records)
    each_s = (sum(ends[-WORKERS:]) - sum(ends[:WORKERS])) / WORKERS / (ROUNDS - 1)
    print(
        f"a trial: {each_s:.2f} s in a sweep against {alone_s:.2f} s in a process pool, "
        f"{each_s / alone_s - 1:+.1%} (target 10%), and {whole_s - ROUNDS * each_s:.0f} s once"
    )


if __name__ == "__main__":
    source = sys.argv[1] if len(sys.argv) > 1 else "cora"
    with tempfile.TemporaryDirectory() as folder:
        main(Setting(Path(folder), located(source), toy=False))
