"""Times `tagray report` on a store of 10,000 runs, which are copies of one real run.

python benchmarks/report.py [DATASET]
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np

from tagray import Study
from tagray.files import cache_root
from tagray.store.cache import StageCache
from tagray.store.runs import RunStore
from tagray.sweep.plan import plan_study
from tagray.training.trial import run_trial


def fill(folder: str, dataset: str) -> None:
    """20 rows x 25 settings x 4 ratios x 5 seeds, with random scores."""
    study = Study(
        models=["mlp", "gcn", "gat", "sage"],
        datasets=dataset,
        ratios=[0.1, 0.2, 0.3, 0.6],
        grid={"lr": [0.001, 0.003, 0.01, 0.03, 0.1], "batch_size": [16, 32, 64, 128, 256]},
        compare={"num_layers": [1, 2, 3, 4, 5]},
        out=folder,
    )
    plan, cache, random = plan_study(study), StageCache(cache_root()), np.random.RandomState(0)
    store, first = plan.store, plan.work.trials[4]
    store.add_study(plan.manifest, plan.graphs)
    cache.build(first.inputs.stages)
    list(run_trial(replace(first, runs=first.runs[:1]), cache, store))
    [(real_id, real)] = store.records().items()
    for run in [run for trial in plan.work.trials for run in trial.runs if run.run_id != real_id]:
        scores = {name: random.uniform(0.7, 0.9) for name in real.scores}
        record = real.model_copy(update={"spec": run, "scores": scores})
        store.record_file(run.run_id).write_text(record.model_dump_json())
        os.link(*(store.root / "outputs" / f"{name}.safetensors" for name in (real_id, run.run_id)))


def main(dataset: str = "scipy") -> None:
    with tempfile.TemporaryDirectory() as folder:
        fill(folder, dataset)
        print(f"{len(RunStore.existing(folder).records()):,} runs")
        for options in ("--format=table", "--format=latex --part=all", "--format=html"):
            started = time.perf_counter()
            command = [sys.executable, "-m", "tagray", "report", folder, *options.split()]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"{options:28}{time.perf_counter() - started:5.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
