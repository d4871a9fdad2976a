"""Joining a Ray cluster, or starting one on this machine, and seeing what it has."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import ray
import torch

from tagray.console import count

_OBJECT_STORE_BYTES = 1 << 30


@dataclass(frozen=True)
class Machines:
    cpus: int
    gpus: int
    node_cpus: int
    """Those of the smallest node that will train, so that any such node can take a request."""
    node_memory: int

    @classmethod
    def current(cls) -> "Machines":
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        nodes = [n for n in nodes if n.get("GPU")] or [n for n in nodes if n.get("CPU")] or nodes
        return cls(
            cpus=max(1, int(sum(node.get("CPU", 0) for node in nodes))),
            gpus=int(sum(node.get("GPU", 0) for node in nodes)),
            node_cpus=max(1, int(min(node.get("CPU", 0) for node in nodes))),
            node_memory=int(min(node["memory"] for node in nodes)),
        )

    def __str__(self) -> str:
        return f"{count(self.cpus, 'CPU')} and {count(self.gpus, 'GPU')}"


@contextmanager
def connected() -> Iterator[Machines]:
    """Use the caller's Ray, or the cluster at RAY_ADDRESS, or else a private one for this block."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            if os.environ.get("RAY_ADDRESS"):
                stack.callback(ray.shutdown)
                ray.init(logging_level=logging.ERROR)
            else:
                stack.enter_context(_private_ray())
        yield Machines.current()


@contextmanager
def _private_ray() -> Iterator[None]:
    # Under /tmp because Ray's sockets go here, and a socket's path ends at 107 bytes.
    with tempfile.TemporaryDirectory(
        prefix="tagray-", dir="/tmp", ignore_cleanup_errors=True
    ) as home:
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


_PROCESS_TOKEN = secrets.token_hex(32)


def _token() -> dict[str, str]:
    """Ray reads its token once per process, so a notebook's later studies must use the same."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    users_own = Path.home() / ".ray" / "auth_token"
    if users_own.exists():
        return {"RAY_AUTH_TOKEN_PATH": str(users_own)}
    return {"RAY_AUTH_TOKEN": _PROCESS_TOKEN}
