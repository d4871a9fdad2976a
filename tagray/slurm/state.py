"""A cluster's files, through which the login node and the jobs talk. They are private."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tagray.errors import TagrayError
from tagray.files import atomic, refresh

OFFLINE = {"HF_HUB_OFFLINE": "1", "TAGRAY_OFFLINE": "1"}
"""Compute nodes often have no internet, so a job that lacks a file says so and does not wait."""
USER_HOME = "TAGRAY_USER_HOME"
"""Set where HOME is the private one of a Ray head."""


def user_home() -> Path:
    return Path(os.environ.get(USER_HOME) or Path.home())


def clusters_root() -> Path:
    root = os.environ.get("XDG_STATE_HOME") or user_home() / ".local" / "state"
    return Path(root) / "tagray" / "clusters"


@dataclass(frozen=True)
class ClusterState:
    """Small JSON entries.

    launch: how `ray up` was called.  head: the running head's addresses.  tags/JOB: Ray's tags.
    joined/JOB: the worker got as far as Ray.  problem: why no more workers are submitted.
    """

    folder: Path

    @classmethod
    def named(cls, name: str) -> ClusterState:
        return cls(clusters_root() / name)

    @classmethod
    def launched(cls) -> list[ClusterState]:
        """The clusters that were brought up and not taken down."""
        return [cls(path.parent) for path in sorted(clusters_root().glob("*/launch.json"))]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def token_file(self) -> Path:
        return self.folder / "token"

    @property
    def head_home(self) -> Path:
        return self.folder / "home"

    @property
    def ray_config(self) -> Path:
        """Also what keeps a head from querying cloud metadata addresses."""
        return self.head_home / "ray_bootstrap_config.yaml"

    def log(self, job: str) -> Path:
        return self.folder / "logs" / f"{job}.log"

    def log_tail(self, job: str) -> str:
        log = self.log(job)
        lines = log.read_text(errors="replace").splitlines()[-15:] if log.exists() else []
        return "\n".join([f"From {log}:", *lines])

    def job_ids(self) -> list[str]:
        """Of every job submitted for this head, ended or not."""
        return [name.removeprefix("tags/") for name in self.names("tags/*")]

    def require_same_python(self) -> None:
        python = self.read("launch")["python"]
        if Path(python).parent != Path(sys.executable).parent:
            raise TagrayError(
                f"The cluster {self.name} runs another environment, {python}. Give this project "
                "a cluster_name of its own in cluster.yaml, or set TAGRAY_CLUSTER=none."
            )

    def create(self) -> None:
        for path in (self.folder, self.head_home, self.log("").parent):
            path.mkdir(parents=True, exist_ok=True)
            path.chmod(0o700)

    def read(self, name: str) -> Any:
        """None if there is no such entry."""
        refresh(self._path(name).parent)
        try:
            return json.loads(self._path(name).read_text())
        except FileNotFoundError:
            return None

    def write(self, name: str, value: Any) -> None:
        write_private(self._path(name), json.dumps(value).encode())

    def remove(self, *names: str) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)

    def names(self, pattern: str) -> list[str]:
        paths = sorted(self.folder.glob(f"{pattern}.json"))
        return [str(path.relative_to(self.folder).with_suffix("")) for path in paths]

    def client_environment(self) -> dict[str, str]:
        """What a process on one of the cluster's nodes needs to join it."""
        head = self.read("head")
        environment = {"RAY_ADDRESS": head["address"], **self.token_environment()}
        environment["TAGRAY_CLUSTER"] = self.name
        if head["address"].startswith("127."):
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        return environment

    def token_environment(self) -> dict[str, str]:
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self.token_file)}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.json"


def write_private(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_bytes(content)
