"""An MLflow experiment, whose runs go by tagray's own ids."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from tagray.files import atomic
from tagray.hashing import digest
from tagray.sweep.mlflow_view import EXPERIMENT_TAGS, runs_page

RUN_ID, POINT_ID = "tagray.run_id", "tagray.point_id"
_LOCK_TIMEOUT_S = 600


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').resolve()}"


def how_to_open(url: str) -> str:
    served = tracking_uri().startswith("http")
    return f"MLflow: {url}" if served else f"MLflow: run `mlflow ui`, then open {url}"


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


def now_ms() -> int:
    return int(time.time() * 1000)


@dataclass
class Tracked:
    mlflow_id: str
    started_ms: int
    tags: dict[str, str]
    has_params: bool = False


class Experiment:
    def __init__(self, name: str) -> None:
        self.name, self.uri = name, tracking_uri()
        self.id: str | None = None
        self.runs: dict[str, Tracked] = {}
        self.listed_at_ms = 0

    @property
    def url(self) -> str | None:
        server = self.uri if self.uri.startswith("http") else "http://127.0.0.1:5000"
        return self.id and f"{without_password(server).rstrip('/')}/{runs_page(self.id)}"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One writer at a time: SQLite fails when two processes create one database."""
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        database = None
        if self.uri.startswith("sqlite:///"):
            database = Path(self.uri.removeprefix("sqlite:///").partition("?")[0])
            path = Path(f"{database}.lock")
        else:  # On a local disk, since a server is the way out where the shared one cannot lock.
            path = Path(tempfile.gettempdir(), f"tagray.{os.getuid()}.{digest(self.uri)}.lock")
        with FileLock(path, timeout=_LOCK_TIMEOUT_S):
            if database and not database.exists():
                # MLflow cannot open a database whose creation was interrupted.
                with atomic(database) as scratch:
                    MlflowClient(f"sqlite:///{scratch}")
            self.client: Any = MlflowClient(self.uri)
            self.id = self.id or self._found_or_created()
            self._list_runs()
            yield

    def _found_or_created(self) -> str:
        client, found = self.client, self.client.get_experiment_by_name(self.name)
        if found and found.lifecycle_stage == "deleted":
            client.restore_experiment(found.experiment_id)
        own = found.experiment_id if found else client.create_experiment(self.name)
        for name, value in EXPERIMENT_TAGS.items():
            if not found or name not in found.tags:
                client.set_experiment_tag(own, name, value)
        return own

    def _list_runs(self) -> None:
        """Learn of the runs made since the last look, perhaps by another sweep."""
        since, now, page = f"start_time >= {self.listed_at_ms}", now_ms(), None
        while True:
            found = self.client.search_runs([self.id], since, page_token=page)
            for run in found:
                tags, info = dict(run.data.tags), run.info
                if key := tags.get(RUN_ID) or tags.get(POINT_ID):
                    self.runs[key] = Tracked(
                        info.run_id, info.start_time, tags, bool(run.data.params)
                    )
            if not (page := found.token):
                break
        self.listed_at_ms = now

    def run(self, key: str, name: str, tags: dict[str, str]) -> Tracked:
        """Created if it is new."""
        if key not in self.runs:
            info = self.client.create_run(self.id, tags=tags, run_name=name[:250]).info
            self.runs[key] = Tracked(info.run_id, info.start_time, tags)
        return self.runs[key]

    def tag(self, key: str, name: str) -> str | None:
        return self.runs[key].tags.get(name) if key in self.runs else None

    def end(self, run: Tracked, seconds: float = 0, status: str = "FINISHED") -> None:
        """The duration shown is that of the training, not of the mirroring."""
        self.client.set_terminated(run.mlflow_id, status, run.started_ms + int(1000 * seconds))

    def log(
        self,
        run: Tracked,
        tags: dict[str, str],
        params: dict[str, Any] | None = None,
        metrics: Sequence[tuple[str, float, int, int]] = (),
    ) -> None:
        """MLflow writes the tags last, so they can say that the rest is there."""
        from mlflow.entities import Metric, Param, RunTag

        # It refuses a change of parameters, such as a dataset's new name.
        params = {} if run.has_params else params or {}
        self.client.log_batch(
            run.mlflow_id,
            [Metric(*metric) for metric in metrics],
            [Param(name, str(value)) for name, value in params.items()],
            [RunTag(*tag) for tag in tags.items()],
        )
        run.tags, run.has_params = run.tags | tags, run.has_params or bool(params)
