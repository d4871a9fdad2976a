"""The benchmarks run, and their two sides agree. Nothing here looks at a time."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


def benchmark(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_rows_that_need_neither_ray_nor_mlflow(monkeypatch):
    for name in ("ray", "mlflow"):
        Path(f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    rows = ["gpu-gcn", "gpu-wikics", "gpu-sheaformer", "encoding", "relations", "llaga"]
    assert benchmark("run.py", "--toy", *rows, "fine-tuning").count("; agree: ") == 16


def test_whole_commands(outside_calls):
    assert benchmark("run.py", "--toy", "cpu-gcn", "short-runs").count("; agree: ") == 2
    assert outside_calls() == []
