"""Holds a worker just before it stores a run, while the store has as many as the gate file says."""

import os
import sys
import time
from pathlib import Path


def hold(event, args):
    if event == "os.rename" and Path(os.fsdecode(args[1])).parent.name == "runs":
        runs = Path(os.fsdecode(args[1])).parent
        gate = runs.parents[1] / "gate"
        while gate.exists() and len(list(runs.glob("*.json"))) >= int(gate.read_text() or 0):
            (gate.parent / f"held-{os.environ.get('SLURM_JOB_ID')}").touch()
            time.sleep(0.2)


sys.addaudithook(hold)
