"""`ray up` and sweeps on a real SLURM, and on one machine without it."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import (
    ROOT,
    SMALL,
    mlflow_runs,
    needs,
    small_study,
    tagray,
    toy_graph,
    train_here,
    write_folder,
)
from huggingface_hub.constants import HF_HUB_CACHE

from tagray.report.results import Results
from tagray.store.runs import RunStore

HERE = Path(__file__).parent
PROGRAMS = Path(sys.executable).parent
GRAPH = toy_graph(noise=0.5)
GCN_SWEEP = "python -m tagray run --model gcn --dataset toy --seeds 0 --set epochs=12"

pytestmark = pytest.mark.slow


def in_sandbox(scenario, sweep):
    needs(os.geteuid() == 0 and shutil.which("slurmctld"), "root and Debian's SLURM packages")
    write_folder(GRAPH, Path("toy"))
    Path("home").mkdir()
    environment = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "HOME": str(Path("home").resolve())}
    environment["PYTHONPATH"] = f"{HERE / 'pacing'}:{ROOT}"
    command = [ROOT / "cluster/sandbox.sh", "python", HERE / "scenarios.py", scenario, sweep]
    assert subprocess.run(command, env=os.environ | environment, timeout=1800).returncode == 0


def sheaformer_sweep(lm):
    settings = {"epochs": 6, "lr": [1e-4, 1e-2]}
    study = small_study(
        "sheaformer", lm, GRAPH, settings, seeds=range(4), ratios=[0.2, 0.6], out="local"
    )
    options = SMALL["sheaformer"] | {"epochs": 6, "lr": "1e-4,1e-2"}
    words = ["python", str(ROOT / "sweeps/sheaformer_grid.py"), "--lm", lm, "--dataset", "toy"]
    words += [
        "--seeds=0,1,2,3",
        "--ratios=0.2,0.6",
        *(f"--set={k}={v}" for k, v in options.items()),
    ]
    return shlex.join(words), study


def assert_same_as_a_local_run(study, monkeypatch):
    store = RunStore.existing("results")
    results = Results.of(store, store.manifests()[0])
    monkeypatch.setenv("TAGRAY_CACHE", str(Path("another cache").resolve()))
    local, _ = train_here(study)
    assert results.complete
    assert results.runs["run_id"].tolist() == local.runs["run_id"].tolist()
    pd.testing.assert_frame_equal(results.table, local.table)
    mirrored = [run.data.tags["tagray.run_id"] for run in mlflow_runs()[0]]
    assert sorted(mirrored) == sorted(results.runs["run_id"])
    return set(results.runs["host"])


def test_rays_commands_and_two_clusters_on_a_node(lm, monkeypatch):
    """The sweep uses a hub model, fetched beforehand since the sandbox cannot reach the hub."""
    encoder = "all-MiniLM-L6-v2"
    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
    tagray("run", "--model=gcn", "--features", encoder, "--fetch")
    in_sandbox("commands", f"{GCN_SWEEP} --features {encoder}")
    study = small_study("gcn", lm, GRAPH, features=encoder, out="local")
    assert assert_same_as_a_local_run(study, monkeypatch) < {"n2", "n3"}


def test_a_users_method_a_search_and_an_ensemble_on_workers(monkeypatch):
    Path("code").mkdir()
    Path("code/layers.py").write_text("from torch_geometric.nn import GCN as Net")
    Path("my.py").write_text("""
from layers import Net
class Mine(Net):
    def __init__(self, in_channels, out_channels, hidden=8):
        super().__init__(in_channels, hidden, 2, out_channels)
""")
    Path("code/sweep.py").write_text("""
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from tagray import Study
study = Study(
    models="my.py:Mine", datasets="toy", seeds=[0, 1], grid={"lr": tune.loguniform(1e-4, 0.1)},
    samples=4, searcher=OptunaSearch(seed=0), scheduler=ASHAScheduler(max_t=12), ensemble=True,
)
if __name__ == "__main__":
    study.main()
""")
    in_sandbox("one_sweep", "python code/sweep.py")
    monkeypatch.syspath_prepend("code")
    study = replace(runpy.run_path("code/sweep.py")["study"], out="local")
    assert assert_same_as_a_local_run(study, monkeypatch) <= {"n2", "n3"}


def test_ray_up_refuses_what_would_never_run():
    in_sandbox("refusals", GCN_SWEEP)


def test_a_sweep_survives_the_queue(lm, empty_cache, monkeypatch):
    sweep, study = sheaformer_sweep(lm)
    in_sandbox("faults", sweep)
    assert assert_same_as_a_local_run(study, monkeypatch) == {"n2", "n3"}


def test_the_batch_job_requeues_itself_until_done(lm, empty_cache, monkeypatch):
    sweep, study = sheaformer_sweep(lm)
    in_sandbox("batch_job", sweep)
    assert assert_same_as_a_local_run(study, monkeypatch) <= {"n2", "n3"}


def test_without_slurm_the_same_file_starts_one_machine(lm, outside_calls, monkeypatch):
    write_folder(GRAPH, Path("toy"))
    Path("bin").mkdir()
    Path("bin/bash").symlink_to(shutil.which("bash"))
    environment = {"PATH": f"{PROGRAMS}:{Path('bin').resolve()}", "HOME": str(Path.cwd())}

    def sh(command):
        done = subprocess.run(
            shlex.split(command), env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    try:
        assert "No SLURM here" in sh(f"ray up -y {ROOT}/cluster.yaml")
        head = psutil.Process(int(sh("tagray status").splitlines()[3].partition("-")[0]))
        family = [head, *head.children(recursive=True)]
        listening = {
            c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"
        }
        assert "Running on the cluster tagray" in sh(GCN_SWEEP)
    finally:
        sh(f"ray down -y {ROOT}/cluster.yaml")
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert outside_calls() == []
    assert_same_as_a_local_run(small_study("gcn", lm, GRAPH, out="local"), monkeypatch)
