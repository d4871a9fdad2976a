"""What a study will train on, as far as can be told before Ray starts."""

import os
from typing import Any, NamedTuple

import joblib
import torch

from tagray.sweep.remote import launch_settings


class Capacity(NamedTuple):
    cpus: int
    gpus: int
    is_remote: bool = False


def capacity() -> Capacity:
    """A login node and its cluster's head give the same answer."""
    launch = launch_settings() or {}
    if launch.get("slurm") and (nodes := largest_workers(launch)):
        cpus, gpus = (int(sum(node[kind] for node in nodes)) for kind in ("CPU", "GPU"))
        return Capacity(cpus, gpus * (not os.environ.get("TAGRAY_PRETEND_GPUS")), is_remote=True)
    cpus = joblib.cpu_count()  # It knows of a job's and a container's limits.
    nodes_in_job = int(os.environ.get("TAGRAY_NODES", 1))
    return Capacity(nodes_in_job * cpus, nodes_in_job * torch.cuda.device_count())


def largest_workers(launch: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that a cluster which scales may start, up or not."""
    return sorted(launch["workers"], key=lambda node: -node["GPU"])[: launch["max_workers"]]
