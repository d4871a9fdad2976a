"""One Ray node as a child process, kept within its job's allocation."""

import os
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tagray.errors import TagrayError
from tagray.slurm.settings import task_memory
from tagray.slurm.state import OFFLINE, USER_HOME, ClusterState

_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_START_ATTEMPTS = 3
_START_TIMEOUT_S = 300
_A_YEAR_S = str(365 * 24 * 3600)
# Port 0 lets the system choose, so that any number of nodes can share a machine.
_ANY_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]


def on_slurm() -> bool:
    return "SLURM_JOB_ID" in os.environ


@contextmanager
def ray_head(
    state: ClusterState, job: str, autoscaling: bool, dashboard: bool, stopping: Callable[[], bool]
) -> Iterator[subprocess.Popen[bytes]]:
    """A healthy head, announced in the cluster's folder. An autoscaling one takes no work."""
    for _ in range(
        _START_ATTEMPTS
    ):  # Another program may take a port between choosing and binding.
        gcs, web, client, autoscaler_metrics, dashboard_metrics = _free_ports(5)
        ip = _own_ip()
        environment = {
            "HOME": str(state.head_home),
            USER_HOME: str(Path.home()),
            "PYTHONUSERBASE": site.getuserbase(),
            "AUTOSCALER_METRIC_PORT": str(autoscaler_metrics),
            "DASHBOARD_METRIC_PORT": str(dashboard_metrics),
            "RAY_enable_autoscaler_v2": str(int(autoscaling)),
            # By default, a worker that is queued for an hour is cancelled, and loses its place.
            "RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S": _A_YEAR_S,
        }
        options = ["--head", f"--port={gcs}", f"--ray-client-server-port={client}"]
        options += [f"--include-dashboard={dashboard}", f"--dashboard-host={ip}"]
        options += [f"--dashboard-port={web}"]
        if autoscaling:
            options += [f"--autoscaling-config={state.ray_config}", "--num-cpus=0", "--num-gpus=0"]
        with _ray_start(state, options, environment) as process:
            if _becomes_healthy(state, process, f"{ip}:{gcs}", web if dashboard else gcs, stopping):
                state.write("head", {"job": job, "address": f"{ip}:{gcs}", "dashboard_port": web})
                try:
                    yield process
                finally:
                    state.remove("head")
                return
        if stopping():
            break
    raise TagrayError("Ray's head did not start. Its output is above.")


@contextmanager
def ray_worker(state: ClusterState) -> Iterator[subprocess.Popen[bytes]]:
    if (head := state.read("head")) is None:
        raise TagrayError("The head has ended, so this worker has nothing to join.")
    with _ray_start(state, [f"--address={head['address']}"], {}) as process:
        yield process


@contextmanager
def _ray_start(
    state: ClusterState, options: list[str], environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    # Short, since a socket's path ends at 107 bytes. Private, since Ray opens its folder to all.
    with tempfile.TemporaryDirectory(
        prefix="tagray-", dir="/tmp", ignore_cleanup_errors=True
    ) as temp:
        command = [*_RAY, "start", "--block", f"--node-ip-address={_own_ip()}", *_ANY_PORTS]
        command += [f"--temp-dir={temp}/ray", *_allocation(), *options]
        process = subprocess.Popen(command, env=_environment(state) | environment)
        try:
            yield process
        finally:
            _end(process)
            for log in Path(temp).glob("ray/session_latest/logs/monitor.log"):
                state.log("autoscaler").write_bytes(log.read_bytes())


def _environment(state: ClusterState) -> dict[str, str]:
    loopback_only = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(on_slurm()))}
    return {**os.environ, **state.token_environment(), **loopback_only, **OFFLINE}


def _allocation() -> list[str]:
    """Ray would count all of the machine's cores, GPUs and memory."""
    if not on_slurm():
        import torch

        return [f"--num-gpus={torch.cuda.device_count()}", f"--object-store-memory={1 << 30}"]
    cpus = int(os.environ["SLURM_CPUS_ON_NODE"])
    per_cpu_mb = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    memory = (int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or cpus * per_cpu_mb) << 20
    memory = memory or psutil.virtual_memory().total
    return [
        f"--num-cpus={cpus}",
        f"--num-gpus={os.environ.get('SLURM_GPUS_ON_NODE', 0)}",
        f"--memory={task_memory(memory)}",
        f"--object-store-memory={max(memory // 10, 100 << 20)}",
    ]


def _own_ip() -> str:
    if not on_slurm():
        return "127.0.0.1"
    ip = socket.gethostbyname(socket.gethostname())
    if ip.startswith("127."):  # Debian's hosts file does this. A UDP connect sends nothing.
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((os.environ["SLURM_SUBMIT_HOST"], 9))
            return probe.getsockname()[0]
    return ip


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for held in sockets:
            held.bind(("", 0))
        return [held.getsockname()[1] for held in sockets]


def _becomes_healthy(
    state: ClusterState,
    process: subprocess.Popen[bytes],
    address: str,
    last_port: int,
    stopping: Callable[[], bool],
) -> bool:
    """`ray start` can go on running with parts of the head dead, so ask for the node itself."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline and not stopping():
        time.sleep(0.5)
        with suppress(OSError):
            socket.create_connection((address.rpartition(":")[0], last_port), timeout=5).close()
            if has_raylet(process):
                check = [*_RAY, "health-check", f"--address={address}"]
                if subprocess.run(check, env=_environment(state)).returncode == 0:
                    return process.poll() is None
    return False


def has_raylet(process: subprocess.Popen[bytes]) -> bool:
    with suppress(psutil.Error):
        return any(child.name() == "raylet" for child in psutil.Process(process.pid).children())
    return False


def _end(process: subprocess.Popen[bytes]) -> None:
    """By process id, and so only this node. `ray stop` would end every Ray of the user's."""
    family = []
    with suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=3)
    process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
