"""Joining a Ray cluster, or starting one on this machine, and seeing what it has."""

import logging
import os
import secrets
import shutil
import site
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import ray
import torch
from filelock import FileLock
from huggingface_hub.constants import HF_HUB_CACHE

from tagray.console import console, count
from tagray.errors import TagrayError
from tagray.sweep.capacity import largest_workers
from tagray.sweep.remote import launch_settings, on_login_node

_OBJECT_STORE_BYTES = 1 << 30
_ALIVE = "sweep.lock"
_ON_LOGIN_NODE = (
    "No cluster is up, so this trains here. On a login node, press Ctrl-C and run "
    "`ray up cluster.yaml` first."
)


@dataclass(frozen=True)
class Machines:
    cpus: int
    gpus: int
    node_cpus: int
    """Those of the smallest node that will train, so that any such node can take a request."""
    node_memory: int
    node_gpus: int = 1

    @classmethod
    def current(cls) -> Machines:
        """For a cluster that scales, the workers that it may start, up or not."""
        launch = launch_settings() or {}
        if launch.get("slurm"):
            if not (nodes := largest_workers(launch)):
                raise TagrayError("The cluster may start no worker. Raise max_workers.")
        else:
            expected = int(os.environ.get("TAGRAY_NODES", 1))  # Those of a fixed allocation.
            while len(nodes := [n["Resources"] for n in ray.nodes() if n["Alive"]]) < expected:
                time.sleep(1)
        nodes = [n for n in nodes if n.get("GPU")] or [n for n in nodes if n.get("CPU")] or nodes
        return cls(
            cpus=max(1, int(sum(node.get("CPU", 0) for node in nodes))),
            gpus=int(sum(node.get("GPU", 0) for node in nodes)),
            node_cpus=max(1, int(min(node.get("CPU", 0) for node in nodes))),
            node_gpus=int(max(node.get("GPU", 0) for node in nodes)),
            node_memory=int(min(node["memory"] for node in nodes)),
        )

    def __str__(self) -> str:
        return f"{count(self.cpus, 'CPU')} and {count(self.gpus, 'GPU')}"


def check_gpu() -> None:
    """A worker that was given a GPU must not fall back to its CPU, except in the SLURM sandbox."""
    pretend = os.environ.get("TAGRAY_PRETEND_GPUS")
    if ray.get_gpu_ids() and not torch.cuda.is_available() and not pretend:
        raise TagrayError(
            f"{socket.gethostname()} gave this job a GPU that torch {torch.__version__} cannot "
            "use. Install a CUDA build of torch that suits the node's driver."
        )


@contextmanager
def connected() -> Iterator[Machines]:
    """Use the caller's Ray, or the cluster at RAY_ADDRESS, or else a private one for this block."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            if os.environ.get("RAY_ADDRESS"):
                stack.callback(ray.shutdown)
                workers = {"HOME": str(Path.home()), "HF_HUB_CACHE": HF_HUB_CACHE}
                ray.init(logging_level=logging.ERROR, runtime_env={"env_vars": workers})
            else:
                if on_login_node():
                    console.print(_ON_LOGIN_NODE, style="yellow")
                stack.enter_context(_private_ray())
        yield Machines.current()


@contextmanager
def _private_ray() -> Iterator[None]:
    _remove_homes_of_killed_sweeps()
    # Under /tmp because Ray's sockets go here, and a socket's path ends at 107 bytes.
    with (
        tempfile.TemporaryDirectory(
            prefix="tagray-", dir="/tmp", ignore_cleanup_errors=True
        ) as home,
        FileLock(Path(home, _ALIVE)),
    ):
        # A Ray head queries cloud metadata addresses unless its HOME holds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        head = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), **_token()}
        workers = {"HOME": str(Path.home()), "HF_HUB_OFFLINE": "1"}
        try:
            with patch.dict(os.environ, head):
                ray.init(
                    address="local",
                    # Ray also counts GPUs that this build of torch cannot use.
                    num_gpus=torch.cuda.device_count(),
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": workers},
                    _temp_dir=home,
                )
            yield
        finally:
            ray.shutdown()


def _remove_homes_of_killed_sweeps() -> None:
    """A home gets its config only once its sweep holds the lock."""
    for config in Path("/tmp").glob("tagray-*/ray_bootstrap_config.yaml"):
        lock = config.with_name(_ALIVE)
        with suppress(OSError):
            if lock.stat().st_uid == os.getuid():
                with FileLock(lock, timeout=0):
                    shutil.rmtree(lock.parent)


_PROCESS_TOKEN = secrets.token_hex(32)


def _token() -> dict[str, str]:
    """Ray reads its token once per process, so a notebook's later studies must use the same."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    users_own = Path.home() / ".ray" / "auth_token"
    if users_own.exists():
        return {"RAY_AUTH_TOKEN_PATH": str(users_own)}
    return {"RAY_AUTH_TOKEN": _PROCESS_TOKEN}
