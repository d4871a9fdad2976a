"""Starting, listing and ending a cluster's jobs: through SLURM, or as processes on this machine."""

import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import psutil

from tagray.errors import TagrayError
from tagray.slurm.settings import WARNING_S, NodeType
from tagray.slurm.state import USER_HOME, ClusterState, user_home

_NOT_INHERITED = re.compile(
    r"SLURM_(?!CONF)|SLURMD_|SRUN_|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    r"|RAY_(ADDRESS|AUTH_|CLOUD_|NODE_|OVERRIDE_|ENABLE_WINDOWS|enable_autoscaler)|\w+_METRIC_PORT"
    rf"|HF_TOKEN$|HUGGING_FACE_HUB_TOKEN|{USER_HOME}"
)
SMALLER_JOB = "Edit `time`, or the size of the job, in its node_config."
_KEYS_BY_REASON = {
    "partition": "`partition`",
    "account": "`account`",
    "time": "`time`",
    "qos": "`qos`",
    "gres": "`gpus`",
    "memory": "`memory_gb`",
    "cpu": "`cpus`",
    "configuration": "`gpus`, `cpus` or `memory_gb`",
}


class Job(NamedTuple):
    state: str
    node: str
    reason: str = ""
    time_left: str = ""

    @property
    def never_starts(self) -> bool:
        limits = "PartitionTimeLimit|PartitionConfig|MaxWall|PerJob|PerNode|BadConstraints"
        return self.state == "PENDING" and re.search(limits, self.reason) is not None

    @property
    def ending(self) -> bool:
        return self.state not in ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED")


class Scheduler(Protocol):
    def check(self, name: str, node_type: NodeType) -> None:
        """Raise if a job of this type would never start."""

    def submit(self, script: str, node_type: NodeType, head: bool) -> str: ...

    def jobs(self) -> dict[str, Job]:
        """Raises if they cannot be listed, which must never be taken for there being none."""

    def cancel(self, jobs: Sequence[str]) -> None: ...

    def inside(self, job: str) -> list[str]:
        """The start of a command that runs the rest within a job."""


def scheduler_of(state: ClusterState) -> Scheduler:
    launch = state.read("launch")
    return Slurm(state) if (launch["slurm"] if launch else _has_slurm()) else ThisMachine(state)


def _has_slurm() -> bool:
    """A controller that is down still counts: the login node must not become the cluster."""
    if not shutil.which("sbatch"):
        return False
    try:
        _call("sinfo", "-h")
    except TagrayError as error:
        return "configuration source" not in str(error)  # The programs alone are installed.
    return True


def check_node_types(scheduler: Scheduler, node_types: dict[str, Any]) -> None:
    for name, node_config in node_types.items():
        scheduler.check(name, NodeType.parse(node_config, name))


def job_environment() -> dict[str, str]:
    """This environment, less secrets and the identity of the job and the Ray node that it is in."""
    kept = {key: value for key, value in os.environ.items() if not _NOT_INHERITED.match(key)}
    return kept | {"HOME": str(user_home())}


class Slurm:
    def __init__(self, state: ClusterState) -> None:
        self.state, self.job_name = state, f"ray-{state.name}"

    def check(self, name: str, node_type: NodeType) -> None:
        # Without this, a mistyped worker would be retried for ever while `ray up` reports success.
        try:
            _call("sbatch", "--test-only", *node_type.sbatch_options(), script="#!/bin/bash\n")
            _check_time(node_type)
        except TagrayError as error:
            keys = [key for word, key in _KEYS_BY_REASON.items() if word in str(error).lower()]
            raise TagrayError(
                f"SLURM refuses the node type {name}. {error}\nEdit "
                f"{' or '.join(keys) or 'the options'} in available_node_types.{name}.node_config."
            ) from None

    def submit(self, script: str, node_type: NodeType, head: bool) -> str:
        options = [f"--job-name={self.job_name}", f"--output={self.state.log('%j')}"]
        options += [
            f"--chdir={self.state.read('launch')['folder']}",
            "--export=ALL",
            "--no-requeue",
        ]
        if head:
            options.append(f"--signal=B:USR1@{WARNING_S}")
        printed = _call(
            "sbatch", "--parsable", *options, *node_type.sbatch_options(), script=script
        )
        return printed.split()[-1].partition(";")[0]

    def jobs(self) -> dict[str, Job]:
        # Not --json, which ignores the filters.
        listed = _call("squeue", "-h", "--me", "--name", self.job_name, "-o", "%i|%T|%N|%r|%L")
        rows = (line.split("|") for line in listed.splitlines())
        return {job: Job(*fields) for job, *fields in rows}

    def cancel(self, jobs: Sequence[str]) -> None:
        if jobs:
            _call("scancel", "--quiet", *jobs)

    def inside(self, job: str) -> list[str]:
        terminal = ["--pty"] if sys.stdin.isatty() and sys.stdout.isatty() else []
        return ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", *terminal]


class ThisMachine:
    """A job is a detached process, named by its id and its start so that no other is mistaken."""

    def __init__(self, state: ClusterState) -> None:
        self.state = state

    def check(self, name: str, node_type: NodeType) -> None:
        pass

    def submit(self, script: str, node_type: NodeType, head: bool) -> str:
        gpus = {k: v for k, v in os.environ.items() if k == "CUDA_VISIBLE_DEVICES"}
        log = self.state.log(f"starting-{time.time_ns()}")
        with log.open("w") as output:
            process = psutil.Popen(
                ["bash", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=job_environment() | gpus,
                start_new_session=True,
            )
        log.rename(self.state.log(job := local_job(process)))
        return job

    def jobs(self) -> dict[str, Job]:
        return {
            job: Job("RUNNING", "localhost") for job in self.state.job_ids() if self._process(job)
        }

    def cancel(self, jobs: Sequence[str]) -> None:
        processes = [process for job in jobs if (process := self._process(job))]
        for process in processes:
            process.terminate()
        psutil.wait_procs(processes, timeout=30)

    def inside(self, job: str) -> list[str]:
        return []

    def _process(self, job: str) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(int(job.partition("-")[0]))
            if local_job(process) == job and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def local_job(process: psutil.Process) -> str:
    return f"{process.pid}-{round(process.create_time() - psutil.boot_time())}"


def _check_time(node_type: NodeType) -> None:
    """SLURM accepts a time over the partition's limit, and then lets the job wait for ever."""
    wanted, partitions = node_type.options.get("time"), node_type.options.get("partition")
    if wanted is None or "qos" in node_type.options:  # A QOS may lift the limit.
        return
    rows = (line.split("|") for line in _call("sinfo", "-h", "-a", "-o", "%P|%l").splitlines())
    limits = [
        limit
        for name, limit in rows
        if (name.rstrip("*") in str(partitions).split(",") if partitions else name.endswith("*"))
    ]
    if limits and minutes(wanted) > max(map(minutes, limits)):
        raise TagrayError(f"The time {wanted} is over the limit of {max(limits, key=minutes)}.")


def minutes(limit: str) -> float:
    """From any of SLURM's forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S, or a word for no limit."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        return math.inf
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (60, 1, 1 / 60) if days or len(parts) == 3 else (1, 1 / 60)
    return 1440 * int(days or 0) + sum(p * u for p, u in zip(parts, units, strict=False))


def _call(*command: str, script: str | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            env=job_environment(),
            timeout=120,
        )
    except subprocess.TimeoutExpired:
        raise TagrayError(f"{command[0]} gave no answer in two minutes.") from None
    if done.returncode:
        raise TagrayError(done.stderr.strip() or f"{command[0]} failed.")
    return done.stdout
