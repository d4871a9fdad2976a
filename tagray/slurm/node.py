"""What each of a cluster's jobs runs: `python -m tagray.slurm.node ROLE FOLDER NODE_TYPE`."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tagray.errors import TagrayError
from tagray.files import refresh
from tagray.slurm.ray_process import has_raylet, on_slurm, ray_head, ray_worker
from tagray.slurm.schedulers import Slurm, check_node_types, local_job
from tagray.slurm.state import ClusterState
from tagray.slurm.sweeps import Drivers


class Stop:
    """Notes the warning before the time limit (USR1), or a cancellation."""

    def __init__(self) -> None:
        self.signal: int | None = None
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.signal = self.signal or number

    def __call__(self) -> bool:
        return self.signal is not None

    def wait_for(self, path: Path) -> None:
        while not path.exists() and not self():
            time.sleep(0.2)
            refresh(path.parent)


def run_head(state: ClusterState, job: str, stop: Stop) -> None:
    stop.wait_for(state.token_file)  # `ray up` delivers these once the job is submitted.
    stop.wait_for(state.ray_config)
    if on_slurm() and not stop():
        _check_that_workers_can_be_submitted(state)
    drivers = Drivers(state)
    try:
        with ray_head(state, job, on_slurm(), state.read("launch")["dashboard"], stop) as ray:
            while ray.poll() is None and not stop():
                drivers.tend()
                time.sleep(0.3)
            _cancel_workers(state, job)  # At once, since SLURM will soon kill a cancelled head.
            drivers.interrupt(wait_s=30 if stop.signal == signal.SIGUSR1 else 1)
    finally:
        _cancel_workers(state, job)  # Any that the autoscaler replaced them with.


def _check_that_workers_can_be_submitted(state: ClusterState) -> None:
    node_types = json.loads(state.ray_config.read_text())["provider"]["node_types"]
    try:
        check_node_types(Slurm(state), node_types)
    except (TagrayError, OSError) as error:
        raise TagrayError(
            f"sbatch works on the login node but not within the head's job: {error}\n"
            "If this site forbids that, use cluster/sweep.sbatch."
        ) from None


def run_worker(state: ClusterState, job: str, stop: Stop) -> None:
    with ray_worker(state) as ray:
        while ray.poll() is None and not stop() and not has_raylet(ray):
            time.sleep(0.3)
        if ray.poll() is None:
            state.write(f"joined/{job}", True)
        while ray.poll() is None and not stop():
            time.sleep(0.3)


def _cancel_workers(state: ClusterState, head: str) -> None:
    """Queued workers would outlive the head."""
    if on_slurm():
        with suppress(TagrayError):
            Slurm(state).cancel([job for job in state.job_ids() if job != head])


def main(role: str, folder: str, node_type: str) -> None:
    state, stop = ClusterState(Path(folder)), Stop()
    job = os.environ["SLURM_JOB_ID"] if on_slurm() else local_job(psutil.Process())
    # How Ray's autoscaler matches this node with its job.
    os.environ.update(RAY_CLOUD_INSTANCE_ID=job, RAY_NODE_TYPE_NAME=node_type)
    try:
        (run_head if role == "head" else run_worker)(state, job, stop)
    except TagrayError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
