"""The node provider that cluster.yaml names. Ray calls it on the login node and on the head."""

import atexit
import logging
import re
import shutil
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE

from tagray.errors import TagrayError
from tagray.slurm.runner import START_COMMAND, JobRunner
from tagray.slurm.schedulers import Job, Slurm, check_node_types, scheduler_of
from tagray.slurm.settings import NodeType, Site
from tagray.slurm.state import ClusterState

Config = dict[str, Any]
Tags = dict[str, str]
_LIST_EVERY_S = 10
_FAILED_STARTS_ALLOWED = 3


@contextmanager
def _plainly() -> Iterator[None]:
    """Ray's commands print click's errors without a traceback."""
    try:
        yield
    except TagrayError as error:
        raise click.ClickException(str(error)) from None


class SlurmProvider(NodeProvider):
    """A node's id is its job's. Ray's tags are files in the cluster's folder."""

    def __init__(self, provider_config: Config, cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self.state = ClusterState.named(cluster_name)
        self.scheduler = scheduler_of(self.state)
        self.site = Site.parse(provider_config, "provider")
        self._lock = threading.RLock()
        self._jobs: dict[str, Job] | None = None
        self._listed_at = 0.0
        self._checked = False
        # Ray caches the config in /tmp under one name for all users, and for all to read.
        if cached := provider_config.get("_config_cache_path"):
            atexit.register(_remove_if_ours, Path(cached))

    @staticmethod
    def fillout_available_node_types_resources(config: Config) -> Config:
        """Supply what Ray's schema demands. Errors raised here would become mere warnings."""
        config |= {"auth_mode": "token", "head_start_ray_commands": [START_COMMAND]}
        for key in ("cluster_synced_files", "initialization_commands", "worker_start_ray_commands"):
            config.setdefault(key, [])
        config.setdefault("file_mounts", {})
        config.setdefault("upscaling_speed", 100.0)  # SLURM's queue does the pacing.
        for node_type in config["available_node_types"].values():
            node_type.setdefault("resources", {})
        return config

    @staticmethod
    @_plainly()
    def bootstrap_config(config: Config) -> Config:
        """Ray caches the result, so it must not depend on the machine or the moment."""
        if not re.fullmatch(r"\w[\w.-]*", config["cluster_name"]):
            raise TagrayError("cluster_name may hold only letters, digits, dots and dashes.")
        # Ray has put `setup_commands` in front of both. The jobs run them, so Ray must not.
        setup = {role: config[f"{role}_setup_commands"] for role in ("head", "worker")}
        config |= {"setup_commands": [], "head_setup_commands": [], "worker_setup_commands": []}
        config["provider"]["setup"] = setup
        Site.parse(config["provider"], "provider")
        types = config["available_node_types"]
        for name, entry in types.items():
            node_type = NodeType.parse(entry["node_config"], _place(name))
            entry["resources"] = node_type.resources
            if name == config["head_node_type"]:
                entry |= {"resources": {}, "max_workers": 0}
        config["provider"] |= {
            "use_internal_ips": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "node_types": {name: entry["node_config"] for name, entry in types.items()},
        }
        return config

    @_plainly()
    def prepare_for_head_node(self, cluster_config: Config) -> Config:
        """Called by every `ray up`, so a second one updates the workers' settings."""
        self.state.require_same_python()
        self._check_node_types()
        self.state.remove("problem")
        for job in self.state.job_ids():  # Earlier workers' failures may have been mended.
            self.state.write(f"joined/{job}", True)
        types = cluster_config["available_node_types"].values()
        workers = [entry["resources"] for entry in types for _ in range(entry["max_workers"])]
        capacity = {"workers": workers, "max_workers": cluster_config["max_workers"]}
        self.state.write("launch", self.state.read("launch") | capacity | self.site.model_dump())
        return cluster_config | {"file_mounts": {}}

    @_plainly()
    def create_node(self, node_config: Config, tags: Tags, count: int) -> None:
        name, head = tags[TAG_RAY_USER_NODE_TYPE], tags[TAG_RAY_NODE_KIND] == NODE_KIND_HEAD
        if head:
            self._begin_cluster()
        else:
            self._refuse_if_workers_keep_dying()
        python = self.state.read("launch")["python"]
        role = "head" if head else "worker"
        site = Site.model_validate({k: self.state.read("launch")[k] for k in Site.model_fields})
        script = site.script(
            role, [python, "-m", "tagray.slurm.node", role, str(self.state.folder), name]
        )
        for _ in range(count):
            with self._lock:
                jobs = self.jobs()
                job = self.scheduler.submit(script, NodeType.parse(node_config, _place(name)), head)
                self.set_node_tags(job, tags)
                jobs[job] = Job("PENDING", "")

    def _begin_cluster(self) -> None:
        self._check_node_types()
        self.terminate_nodes(list(self.jobs(0)))  # Workers that an earlier head left behind.
        self._wait_until_empty()
        self._forget()
        self.state.create()
        on_slurm = isinstance(self.scheduler, Slurm)
        if not on_slurm:
            click.echo("No SLURM here, so the cluster is this one machine, on loopback.", err=True)
        launch = {"python": sys.executable, "folder": str(Path.cwd()), "slurm": on_slurm}
        self.state.write("launch", launch | self.site.model_dump())

    def _refuse_if_workers_keep_dying(self) -> None:
        """Ray would go on submitting them, and use up the user's allocation."""
        state, alive = self.state, self.jobs()
        ended = [j for j in state.job_ids() if j not in alive and state.log(j).exists()]
        last = sorted(ended, key=int)[-_FAILED_STARTS_ALLOWED:]
        if len(last) == _FAILED_STARTS_ALLOWED and not any(state.read(f"joined/{j}") for j in last):
            problem = f"Workers end before they join the cluster. {state.log_tail(last[-1])}"
            state.write("problem", f"{problem}\nMend the cause, then run `ray up` again.")
            raise TagrayError(problem)

    def _check_node_types(self) -> None:
        if not self._checked:
            check_node_types(self.scheduler, self.provider_config["node_types"])
            self._checked = True

    def jobs(self, max_age_s: float = _LIST_EVERY_S) -> dict[str, Job]:
        """The jobs that have not ended. While squeue fails, the last list stands."""
        with self._lock:
            if self._jobs is None or time.monotonic() - self._listed_at >= max_age_s:
                try:
                    self._jobs = {
                        i: job for i, job in self.scheduler.jobs().items() if not job.ending
                    }
                except TagrayError as error:
                    if self._jobs is None:
                        raise
                    logging.getLogger(__name__).warning("Could not list the jobs: %s", error)
                self._listed_at = time.monotonic()
            return self._jobs

    @_plainly()
    def non_terminated_nodes(self, tag_filters: Tags) -> list[str]:
        """Queued jobs count, or Ray would submit them again."""
        with self._lock:
            tags = {job: self.node_tags(job) for job in self.jobs()}
        return [job for job in tags if tags[job] and tag_filters.items() <= tags[job].items()]

    def is_running(self, node_id: str) -> bool:
        job = self.jobs().get(node_id)
        return job is not None and job.state == "RUNNING"

    def is_terminated(self, node_id: str) -> bool:
        return node_id not in self.jobs()

    def node_tags(self, node_id: str) -> Tags:
        return self.state.read(f"tags/{node_id}") or {}

    def set_node_tags(self, node_id: str, tags: Tags) -> None:
        with self._lock:
            self.state.write(f"tags/{node_id}", self.node_tags(node_id) | tags)

    def internal_ip(self, node_id: str) -> str | None:
        return socket.gethostbyname(self.jobs()[node_id].node) if self.is_running(node_id) else None

    external_ip = internal_ip

    def terminate_node(self, node_id: str) -> None:
        self.terminate_nodes([node_id])

    @_plainly()
    def terminate_nodes(self, node_ids: list[str]) -> None:
        with self._lock:
            self.scheduler.cancel(node_ids)
            for node_id in node_ids:
                self.jobs().pop(node_id, None)

    @_plainly()
    def cleanup_cluster_resources(self) -> None:
        """The end of `ray down`. The logs stay."""
        self.terminate_nodes(list(self.jobs(0)))  # The head may have submitted one last worker.
        self._wait_until_empty()
        self._forget()

    def _wait_until_empty(self) -> None:
        deadline = time.monotonic() + 90
        while self.scheduler.jobs() and time.monotonic() < deadline:
            time.sleep(1)

    def _forget(self) -> None:
        for name in ("tags", "joined", "sweeps", "home"):
            shutil.rmtree(self.state.folder / name, ignore_errors=True)
        self.state.remove("launch", "head", "problem")
        self.state.token_file.unlink(missing_ok=True)

    def get_command_runner(self, log_prefix: str, node_id: str, *_: Any, **__: Any) -> JobRunner:
        return JobRunner(self, node_id)


def _remove_if_ours(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _place(name: str) -> str:
    return f"available_node_types.{name}.node_config"
