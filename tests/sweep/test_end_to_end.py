"""Whole commands, on a real Ray and a real MLflow database."""

import io
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import ROOT, SMALL, command, is_trainer, mlflow_runs, tagray, toy_graph, write_folder

from tagray import Study
from tagray.sweep.plan import plan_study

SCRIPT = [sys.executable, str(ROOT / "sweeps" / "sheaformer_grid.py")]


def csv_of(*args):
    return pd.read_csv(io.StringIO(tagray(*args).stdout))


def stored():
    return {path.name: path.read_text() for path in Path("results/runs").glob("*.json")}


def started(arguments, until):
    """The running process, once `until` holds."""
    process = subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        # A test run in the background ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    deadline = time.monotonic() + 600
    while not until():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return process


def assert_ended(processes):
    psutil.wait_procs(processes, timeout=120)
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_the_main_script_survives_kill_9(lm, empty_cache, outside_calls):
    sizes = SMALL["sheaformer"] | {"epochs": 8, "lr": "1e-4,1e-2"}
    arguments = [*SCRIPT, "--lm", lm, "--dataset", write_folder(toy_graph(noise=0.5), Path("toy"))]
    arguments += [*(f"--set={key}={value}" for key, value in sizes.items()), "--ratios=0.2,0.6"]

    def run(*more):
        done = subprocess.run([*arguments, *more], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    driver = started(arguments, until=lambda: len(stored()) >= 3)
    children = psutil.Process(driver.pid).children(recursive=True)
    trainers = [child for child in children if is_trainer(child)]
    driver.kill()
    assert_ended(trainers)
    survivors = stored()
    assert len(survivors) < 20

    resumed = run()
    assert f"20 runs, {len(survivors)} stored" in resumed.stderr
    assert survivors.items() <= stored().items()
    assert "toy: settings chosen on validation" in resumed.stdout
    assert "/#/experiments/1/runs" in resumed.stdout
    assert run("--out=anew").stdout.replace("/anew/", "/results/") == resumed.stdout

    again = run()
    assert (again.stdout, "Ray" in again.stderr) == (resumed.stdout, False)
    runs, (mirrored, parents) = csv_of("runs"), mlflow_runs()
    assert sorted(run.data.tags["tagray.run_id"] for run in mirrored) == sorted(runs["run_id"])
    assert (len(mirrored), len(parents)) == (20, 2)
    assert_ended(children)
    assert re.search(r"Report: (.*)", again.stdout)[1] == str(*Path.cwd().glob("results/reports/*"))
    [relations] = Path("results/relations").glob("toy-*.csv")
    assert pd.read_csv(relations)["text"].dropna().str.startswith("They are related because").all()
    assert outside_calls() == []


def test_ctrl_c_a_killed_worker_and_a_diverging_run_cost_only_themselves():
    arguments = ["run", "--model=gcn", "--dataset", write_folder(toy_graph(), Path("toy"))]
    arguments += ["--set=lr=0.01,0.02,1e30", "--set=epochs=200", "--set=patience=200"]
    driver = started(command(*arguments), until=stored)
    children = psutil.Process(driver.pid).children(recursive=True)
    driver.send_signal(signal.SIGINT)
    _, errors = driver.communicate(timeout=120)
    assert (driver.returncode, "Traceback" in errors) == (130, False), errors
    assert "the same command continues it" in errors
    assert_ended(children)

    before = len(stored())
    driver = started(command(*arguments), until=lambda: len(stored()) > before)
    for child in psutil.Process(driver.pid).children(recursive=True):
        if is_trainer(child):
            os.kill(child.pid, signal.SIGKILL)
    output, errors = driver.communicate(timeout=300)
    assert driver.returncode == 1, errors
    assert re.search("gcn on tfidf +5 runs failed +Diverged", output)
    assert csv_of("runs")["status"].value_counts().to_dict() == {"done": 10, "failed": 5}


def test_a_run_that_keeps_killing_its_worker_is_failed_while_the_rest_finish(monkeypatch):
    Path("sitecustomize.py").write_text("""
import os, sys
def crash(event, args):
    if event == "os.rename" and f"outputs/{os.environ['DOOMED']}" in str(args[1]):
        os._exit(9)
sys.addaudithook(crash)
""")
    folder = write_folder(toy_graph(), Path("toy"))
    doomed = plan_study(Study(models="mlp", datasets=folder)).manifest.run_ids[1]
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setenv("DOOMED", doomed)
    assert "died three times" in tagray("run", "--model=mlp", "--dataset=toy", status=1).stdout
    statuses = csv_of("runs").set_index("run_id")["status"]
    assert (statuses.pop(doomed), statuses.tolist()) == ("failed", ["done"] * 4)


def test_two_studies_in_one_python_process(encoder, outside_calls):
    write_folder(toy_graph(), Path("toy"))
    program = f"""
import os, pandas as pd, tagray
graph = tagray.load_graph(pd.read_csv("toy/nodes.csv"), pd.read_csv("toy/edges.csv"))
home = os.environ.get("HOME")
for seeds in ([0], [0, 1]):
    study = tagray.Study(models="mlp", datasets=graph, features={encoder!r}, seeds=seeds)
    results = study.run()
    assert results.runs["status"].tolist() == ["done"] * len(seeds), results.runs["error"]
    assert results.table["n"].tolist() == [len(seeds)]
assert os.environ.get("HOME") == home
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "2 runs, 1 stored, 1 to train" in done.stderr
    assert outside_calls() == []


def test_the_network_guard_notices(outside_calls):
    announce = "import sys; sys.audit('socket.getaddrinfo', 'host.invalid', 80, 0, 0, 0)"
    assert subprocess.run([sys.executable, "-c", announce], capture_output=True).returncode
    assert len(outside_calls()) == 1


@pytest.mark.slow
def test_real_models_by_name():
    folder = write_folder(toy_graph(24), Path("toy"))
    tagray(
        *("run", "--model=sheaformer", "--model=gcn", "--features=all-MiniLM-L6-v2", "--seeds=0"),
        *("--dataset", folder, "--set=relation_tokens=8", "--set=pretrain_epochs=1"),
    )
    table = csv_of("report", "--format=csv")
    assert table["text_model"].tolist() == ["all-MiniLM-L6-v2", "SmolLM2-135M-Instruct"]
    assert (table["mean"] > 60).all()
