"""No finished run is lost or counted twice, and no damaged file is taken as valid."""

import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    command,
    is_trainer,
    mlflow_runs,
    needs,
    server,
    small_study,
    tagray,
    toy_graph,
    train_here,
    write_folder,
)
from mlflow import MlflowClient

from tagray import Study, TagrayError, label_nodes
from tagray.report.results import Results
from tagray.store.runs import RunStore
from tagray.sweep import mirror
from tagray.sweep.plan import plan_study

KILLS = int(os.environ.get("TAGRAY_TEST_KILLS", 4))
"""docs/store.md reports a run with 50."""


def stored(folder="results"):
    return {path.stem: path.read_text() for path in Path(folder, "runs").glob("*.json")}


def assert_as_if_undisturbed(study, folder="results"):
    expected, clean = train_here(replace(study, out="undisturbed"))
    store = RunStore.existing(folder)
    assert sorted(store.records()) == sorted(expected.runs["run_id"])
    for run_id in expected.runs["run_id"]:
        found, wanted = (each.outputs(run_id)["probabilities"] for each in (store, clean))
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    mirrored = [run.data.tags["tagray.run_id"] for run in mlflow_runs()[0]]
    assert sorted(mirrored) == sorted(expected.runs["run_id"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(-(-KILLS // 10)))
def test_kill_9_at_random_moments(seed, encoder, empty_cache):
    """Half of the kills hit the driver, from its start to its last write, and half a worker."""
    chance, folder = random.Random(seed), write_folder(toy_graph(noise=0.4), Path("toy"))
    grid = {"lr": [0.01, 0.02, 0.03], "hidden": [8, 16], "epochs": [150], "patience": [150]}
    study = Study(models=["gcn", "mlp"], datasets=folder, features=encoder, grid=grid)
    options = [f"--set={key}={','.join(map(str, values))}" for key, values in grid.items()]
    sweep = command(
        "run", "--model=gcn", "--model=mlp", "--dataset=toy", "--features", encoder, *options
    )
    finished, kills = {}, {"driver": 0, "worker": 0}
    while sum(kills.values()) < min(10, KILLS):
        driver = psutil.Popen(sweep, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        if kills["worker"] <= kills["driver"] + 1:  # Otherwise the moment falls in the start-up.
            while driver.poll() is None and not (
                busy := [*filter(is_trainer, driver.children(True))]
            ):
                time.sleep(0.05)
            time.sleep(chance.uniform(0, 6))
            with suppress(psutil.NoSuchProcess, IndexError):
                chance.choice(busy).kill()
                kills["worker"] += 1
        time.sleep(chance.uniform(0, 8))
        if driver.poll() is None:
            children = driver.children(recursive=True)
            driver.kill()
            driver.wait()
            psutil.wait_procs(children, timeout=60)
            kills["driver"] += 1
        done = {run_id: text for run_id, text in stored().items() if '"status":"done"' in text}
        assert finished.items() <= done.items()
        finished = done
        if len(done) == 60:  # Too soon, so start afresh.
            assert subprocess.run(sweep, capture_output=True).returncode == 0
            assert_as_if_undisturbed(study)
            finished = {}
            shutil.rmtree("results")
            Path("mlflow.db").unlink()
    last = subprocess.run(sweep, capture_output=True, text=True)
    assert last.returncode == 0, last.stderr
    assert finished.items() <= stored().items()
    assert_as_if_undisturbed(study)
    print(kills)


def files_of(folder, pattern):
    return [path for path in sorted(Path(folder).glob(pattern)) if path.is_file()]


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize(
    "pattern",
    [
        *("results/runs/*", "results/outputs/*", "results/weights/*", "results/fitted/*"),
        *("results/studies/*", "results/decided/*", "results/graphs/*/*.gz", "results/graphs/*/*"),
        *("cache/stages/*/*.npy", "cache/stages/*/.sizes.json", "cache/revisions/*"),
        "cache/s*/*/*.np?",
    ],
)
def test_truncated_files_are_made_again(pattern, share, lm, encoder, empty_cache):
    study = small_study("gcn", lm, features=encoder, ensemble=True)
    before, _ = train_here(study)
    expected = label_nodes().probabilities
    assert files_of(".", pattern)
    for path in files_of(".", pattern):
        os.truncate(path, int(share * path.stat().st_size))

    with suppress(TagrayError):  # Either it refuses, or it is right.
        np.testing.assert_allclose(
            label_nodes(graph=toy_graph()).probabilities, expected, atol=1e-4
        )
    after, _ = train_here(study)
    assert after.table.equals(before.table)
    for again in (label_nodes(), label_nodes(graph=toy_graph())):
        np.testing.assert_allclose(again.probabilities, expected, atol=1e-4)


def test_a_truncated_model_is_named(encoder, lm):
    shutil.copytree(encoder, "model")
    os.truncate("model/model.safetensors", 5000)
    with pytest.raises(TagrayError, match=r"model\.safetensors is cut short"):
        train_here(small_study("gcn", lm, features="./model"))


@pytest.mark.parametrize(
    ("marker", "message"),
    [('{"format": 2}', "is in format 2, and this tagray reads up to 1"), ('{"form', "is damaged")],
)
def test_a_store_that_cannot_be_understood_is_refused_and_left_alone(marker, message, lm):
    study = small_study("mlp", lm)
    train_here(study)
    Path("results/tagray-store.json").write_text(marker)
    before = {path: path.read_bytes() for path in files_of("results", "**/*")}
    for action in (study.run, label_nodes):
        with pytest.raises(TagrayError, match=message):
            action()
    assert message in tagray("report", status=2).stderr
    assert {path: path.read_bytes() for path in files_of("results", "**/*")} == before


def test_a_moved_store_reports_predicts_and_resumes(lm, empty_cache):
    study = small_study("gcn", lm, datasets=write_folder(toy_graph(), Path("toy")), ensemble=True)
    before, _ = train_here(study)
    expected = label_nodes().probabilities
    Path("far").mkdir()
    Path("results").rename("far/away")
    Path("toy").rename("far/toy")
    shutil.rmtree(empty_cache)
    store = RunStore.existing("far/away")
    assert Results.of(store, store.manifests()[0]).table.equals(before.table)
    assert not plan_study(replace(study, out="far/away", datasets="far/toy")).pending()
    moved = label_nodes("far/away", graph="far/toy").probabilities
    np.testing.assert_allclose(moved, expected, atol=1e-5)


@pytest.mark.slow
def test_two_sweeps_share_a_cache_a_store_and_a_database(encoder, empty_cache):
    folder = write_folder(toy_graph(noise=0.4), Path("toy"))
    sweep = ["run", "--model=gcn", "--dataset=toy", "--features", encoder, "--set=lr=0.01,0.02"]
    both = [
        subprocess.Popen(command(*sweep, seeds), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for seeds in ("--seeds=0,1,2,3", "--seeds=0,1,2,4")
    ]
    while any(process.poll() is None for process in both):
        tagray("cache", "--prune", "--days=0")
        time.sleep(5)
    for process in both:
        assert process.returncode == 0, process.stdout.read()
    assert_as_if_undisturbed(
        Study(models="gcn", datasets=folder, features=encoder, grid={"lr": [0.01, 0.02]})
    )


@pytest.mark.slow
@pytest.mark.parametrize(("full", "size_kb"), [("results", 120), ("cache", 80)])
def test_a_full_disk_ends_the_sweep_plainly_and_loses_nothing(full, size_kb, encoder, empty_cache):
    can_mount = subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0
    needs(can_mount, "the right to mount a small disk")
    folder = write_folder(toy_graph(), Path("toy"))
    Path(full).mkdir()
    script = f"""
        mount -t tmpfs -o size={size_kb}k none {full}
        "$@" 2> errors; echo $? > status; cp -r results at-the-error
        mount -o remount,size=50m {full}
        "$@" && cp -r results at-the-end
    """
    sweep = command("run", "--model=gcn", "--dataset=toy", "--features", encoder)
    subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", *sweep], check=True)
    errors = Path("errors").read_text()
    assert (Path("status").read_text(), "Traceback" in errors) == ("2\n", False), errors
    assert "There is no room left for" in errors
    assert stored("at-the-error").items() <= stored("at-the-end").items()
    assert_as_if_undisturbed(Study(models="gcn", datasets=folder, features=encoder), "at-the-end")


@pytest.mark.slow
def test_a_run_that_is_crowded_off_a_shared_gpu_gets_a_whole_one(monkeypatch):
    Path("greedy.py").write_text("""
import ray, torch
class Greedy(torch.nn.Linear):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)
    def forward(self, x, edge_index):
        if ray.is_initialized():
            [bundle] = ray.util.get_current_placement_group().bundle_specs
            if bundle["GPU"] < 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x)
""")
    program = """
import tagray, torch
torch.cuda.device_count = lambda: 1
study = tagray.Study(models="greedy.py:Greedy", datasets="toy", seeds=[0, 1], grid={"epochs": [2]})
print(*study.run().runs["status"])
"""
    write_folder(toy_graph(), Path("toy"))
    monkeypatch.setenv("TAGRAY_PRETEND_GPUS", "1")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "done done\n", done.stderr


@pytest.mark.slow
def test_a_tracking_server_that_goes_down_and_comes_back(lm, monkeypatch):
    results, store = train_here(small_study("mlp", lm, seeds=[0, 1, 2]))
    first, second, _ = results.runs["run_id"]
    serve = ["-m", "mlflow", "server", "--backend-store-uri=sqlite:///mlflow.db", "--workers=1"]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(mirror, "SYNC_EVERY_S", 0.2)

    def wait_for(run_id):
        deadline = time.monotonic() + 120
        while own.mlflow.tag(run_id, "tagray.status") != "done":
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with server(serve) as port:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        own = mirror.Mirror(store, results.manifest)
        own.sync([first])
    with own.live() as ended:
        ended.append(second)
        assert own.try_finish(results) is None
        with server(serve, port):
            wait_for(second)
            assert own.try_finish(results)
            runs = MlflowClient().search_runs([own.mlflow.id], "tags.`tagray.status` = 'done'")
    assert sorted(run.data.tags["tagray.run_id"] for run in runs) == sorted(results.runs["run_id"])
