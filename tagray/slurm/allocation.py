"""A sweep in one fixed allocation, which requeues itself until done. See cluster/sweep.sbatch."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

from tagray.slurm.node import Stop
from tagray.slurm.ray_process import ray_head, ray_worker
from tagray.slurm.state import OFFLINE, ClusterState, write_private


def run_sweep(state: ClusterState, job: str, arguments: list[str]) -> int:
    """On the allocation's first node: start Ray on every node, then Python with `arguments`."""
    stop, nodes = Stop(), int(os.environ["SLURM_JOB_NUM_NODES"])
    shutil.rmtree(state.folder, ignore_errors=True)  # A requeued job has the same id.
    state.create()
    write_private(state.token_file, secrets.token_hex(32).encode())
    write_private(state.ray_config, b"{}")
    each_node = ["srun", "--ntasks-per-node=1", "--kill-on-bad-exit", "--overlap"]
    each_node += [f"--cpus-per-task={os.environ.get('SLURM_CPUS_PER_TASK', 1)}"]
    ray = subprocess.Popen([*each_node, sys.executable, "-m", __spec__.name, "--node"])
    try:
        while ray.poll() is None and not stop() and state.read("head") is None:
            time.sleep(0.3)
        if state.read("head") is None:
            return 1
        environment = {**os.environ, **state.client_environment(), **OFFLINE}
        environment["TAGRAY_NODES"] = str(nodes)
        driver = subprocess.Popen([sys.executable, "-u", *arguments], env=environment)
        while driver.poll() is None and ray.poll() is None and not stop():
            time.sleep(0.3)
        if driver.poll() is None:
            driver.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                driver.wait(20)
            driver.kill()
        return driver.wait()
    finally:
        state.write("done", True)
        with suppress(subprocess.TimeoutExpired):
            ray.wait(15)
        shutil.rmtree(state.folder, ignore_errors=True)
        if stop.signal == signal.SIGUSR1:
            print("The time limit is near. The job is requeued, and will continue.", flush=True)
            subprocess.run(["scontrol", "requeue", job], check=True)


def run_node(state: ClusterState, job: str) -> None:
    stop, first = Stop(), os.environ["SLURM_PROCID"] == "0"
    if not first:
        stop.wait_for(state.folder / "head.json")
    with ray_head(state, job, False, False, stop) if first else ray_worker(state) as ray:
        while not stop() and not state.read("done"):
            if ray.poll() is not None:
                sys.exit("Ray has ended on this node.")
            time.sleep(0.3)


def main(arguments: list[str]) -> None:
    job = os.environ["SLURM_JOB_ID"]
    state = ClusterState.named(f"job-{job}")
    if arguments == ["--node"]:
        run_node(state, job)
    else:
        sys.exit(run_sweep(state, job, arguments))


if __name__ == "__main__":
    main(sys.argv[1:])
