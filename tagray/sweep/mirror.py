"""MLflow as a mirror of the run store: an experiment per study, a parent run per grid point."""

import logging
import os
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType

from tagray.console import console
from tagray.hashing import digest
from tagray.report.results import Results, in_order
from tagray.store.records import GridPoint, Manifest, Record, RunSpec
from tagray.store.runs import RunStore, under
from tagray.sweep.mlflow_view import EXPERIMENT_TAGS, point_name, run_name, runs_page

_SYNC_EVERY_S = 5
_LOCK_TIMEOUT_S = 600
_WITHOUT_LOCKS = (
    " If this disk cannot lock files, as on some NFS and Lustre mounts, first set "
    "MLFLOW_TRACKING_URI to a server, or to sqlite:/// and a file on a local disk."
)
_STATUSES = {"done": "FINISHED", "failed": "FAILED", "pruned": "KILLED"}
_PARENT = "mlflow.parentRunId"
_RUN_ID, _POINT_ID, _STATUS, _MIRRORED, _WEIGHTS, _SUMMARY = (
    f"tagray.{name}"
    for name in ("run_id", "point_id", "status", "finished_at", "weights", "summary")
)


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').resolve()}"


def how_to_open(url: str) -> str:
    served = tracking_uri().startswith("http")
    return f"MLflow: {url}" if served else f"MLflow: run `mlflow ui`, then open {url}"


class Mirror:
    """Brings MLflow up to date with a study's records. Doing so twice changes nothing."""

    def __init__(self, store: RunStore, manifest: Manifest) -> None:
        self.store, self.manifest, self.uri = store, manifest, tracking_uri()
        self.experiment_id: str | None = None
        self.known: dict[str, tuple[str, dict[str, str]]] = {}
        """MLflow's id and tags, by our id of the run or of the grid point."""
        self.with_params: set[str] = set()
        self.listed_at_ms = 0
        logging.getLogger("mlflow").setLevel(logging.ERROR)

    @property
    def url(self) -> str | None:
        if self.experiment_id is None:
            return None
        server = self.uri if self.uri.startswith("http") else "http://127.0.0.1:5000"
        return f"{_without_password(server).rstrip('/')}/{runs_page(self.experiment_id)}"

    def sync(self, run_ids: Iterable[str]) -> None:
        """Mirror those of these runs that are stored."""
        with self._lock():
            self._sync(MlflowClient(self.uri), self.store.records(run_ids))

    def finish(self, results: Results) -> None:
        """Mirror all runs, the winners' weights, the parents' means and the report."""
        with self._lock():
            client, records = MlflowClient(self.uri), self.store.records(results.manifest.run_ids)
            self._sync(client, records)
            for run_id in results.winners["run_id"]:
                if not self._tag(run_id, _WEIGHTS) and (files := self.store.weight_files(run_id)):
                    for path in (*files, self.store.record_file(run_id)):
                        client.log_artifact(self.known[run_id][0], str(path), "model")
                    self._set_tag(client, run_id, _WEIGHTS, f"model/{files[0].name}")
            # A parent may also have children from another study of this name.
            others = [key for key in self.known if self._tag(key, _RUN_ID) and key not in records]
            children = defaultdict(list)
            for _, record in sorted((self.store.records(others) | records).items()):
                if record.status == "done":
                    children[_point_key(record.spec)].append(record)
            for key, done in children.items():
                self._summarise(client, key, done)
            self._log_report(
                client, results, digest([r.finished_at.isoformat() for r in records.values()])
            )

    def try_sync(self, run_ids: Iterable[str]) -> bool:
        return self._try(lambda: self.sync(run_ids))

    def try_finish(self, results: Results) -> bool:
        return self._try(lambda: self.finish(results))

    def _sync(self, client: MlflowClient, records: dict[str, Record]) -> None:
        self._list_runs(client)
        points = {run[0]: p for p in self.store.resolved(self.manifest).points for run in p.runs}
        for run_id, record in records.items():
            mirrored = self._tag(run_id, _MIRRORED)
            # A finished run stands, even if another store has trained the same one again.
            stands = self._tag(run_id, _STATUS) == "done"
            if not stands and mirrored != record.finished_at.isoformat():
                self._log(client, record, points[run_id])

    def _summarise(self, client: MlflowClient, key: str, records: list[Record]) -> None:
        """Give a parent its children's mean and deviation: by ratio, and plainly at the largest."""
        state = digest([r.spec.run_id for r in records])
        if key not in self.known or self._tag(key, _SUMMARY) == state:
            return
        values: dict[str, float] = {}
        for ratio in in_order(record.spec.ratio for record in records):
            scores = [record.scores for record in records if record.spec.ratio == ratio]
            own: dict[str, float] = {"seeds": len(scores)}
            for name in ("val_accuracy", "test_accuracy", "test_macro_f1"):
                own[name] = fmean(score[name] for score in scores)
                if len(scores) > 1:
                    own[f"{name}_std"] = stdev(score[name] for score in scores)
            values |= {f"ratio_{ratio}/{name}": value for name, value in own.items()}
        metrics = [Metric(name, value, _now_ms(), 0) for name, value in (values | own).items()]
        client.log_batch(self.known[key][0], metrics=metrics)
        _end(client, self.known[key][0], records)
        self._set_tag(client, key, _SUMMARY, state)

    def _log_report(self, client: MlflowClient, results: Results, state: str) -> None:
        from tagray.report.page import write_page

        if (key := f"report-{self.manifest.id}") not in self.known:
            self._create(client, key, f"Report {self.manifest.id}", {_POINT_ID: key})
        if self._tag(key, _SUMMARY) != state:
            client.log_artifact(self.known[key][0], str(write_page(results)))
            client.set_terminated(self.known[key][0])
            self._set_tag(client, key, _SUMMARY, state)

    def _try(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            reason = _without_password(str(error).strip().partition("\n")[0])[:300]
            console.print(
                f"MLflow was not updated ({reason}). The runs are safe in {self.store.root}, "
                "and `tagray sync` mirrors them later."
                + (_WITHOUT_LOCKS if self.uri.startswith("sqlite") else "")
            )
            return False
        return True

    @contextmanager
    def live(self) -> Iterator[list[str]]:
        """Yield a list for the ids of ended runs, which a thread mirrors off the training path."""
        ended: list[str] = []
        stop = threading.Event()

        def follow() -> None:
            mirrored = 0
            while not stop.wait(_SYNC_EVERY_S):
                new = ended[mirrored:]
                if new and not self.try_sync(new):
                    return
                mirrored += len(new)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield ended
        finally:
            stop.set()
        thread.join()

    def _lock(self) -> AbstractContextManager[Any]:
        """One writer at a time: SQLite fails when two processes create one database."""
        if self.uri.startswith("sqlite:///"):
            path = Path(self.uri.removeprefix("sqlite:///").partition("?")[0] + ".lock")
        else:  # On a local disk, since a server is the way out where the shared one cannot lock.
            path = Path(tempfile.gettempdir(), f"tagray.{os.getuid()}.{digest(self.uri)}.lock")
        return FileLock(path, timeout=_LOCK_TIMEOUT_S)

    def _list_runs(self, client: MlflowClient) -> None:
        """Learn of the runs made since the last look, perhaps by another sweep."""
        if self.experiment_id is None:
            experiment = client.get_experiment_by_name(self.manifest.name)
            if experiment and experiment.lifecycle_stage == "deleted":
                client.restore_experiment(experiment.experiment_id)
            own = (
                experiment.experiment_id
                if experiment
                else client.create_experiment(self.manifest.name)
            )
            for name, value in EXPERIMENT_TAGS.items():
                if not experiment or name not in experiment.tags:
                    client.set_experiment_tag(own, name, value)
            self.experiment_id = own
        since, now, page = self.listed_at_ms, _now_ms(), None
        while True:
            runs = client.search_runs(
                [self.experiment_id],
                f"start_time >= {since}",
                ViewType.ACTIVE_ONLY,
                page_token=page,
            )
            for run in runs:
                if key := run.data.tags.get(_RUN_ID) or run.data.tags.get(_POINT_ID):
                    self.known[key] = run.info.run_id, dict(run.data.tags)
                    self.with_params.update([key] if run.data.params else [])
            if not (page := runs.token):
                break
        self.listed_at_ms = now

    def _log(self, client: MlflowClient, record: Record, point: GridPoint) -> None:
        spec = record.spec
        if spec.run_id not in self.known:
            parent = self._parent(client, spec, point)
            name = run_name(point, spec)
            self._create(client, spec.run_id, name, {_RUN_ID: spec.run_id, _PARENT: parent})
        mlflow_id = self.known[spec.run_id][0]
        tags = {f"version.{name}": version for name, version in record.versions.items()}
        tags["tagray.data_fingerprint"] = spec.graph
        if record.error or self._tag(spec.run_id, _MIRRORED):  # A retry clears the old error.
            tags["tagray.error"] = (record.error or "")[:2000]
        if record.costs:
            tags |= {"tagray.device": record.costs.device, "tagray.host": record.costs.host}
        client.log_batch(
            mlflow_id,
            metrics=self._metrics(record),
            params=self._params(spec.run_id, spec, seed=spec.seed, ratio=spec.ratio),
            tags=[RunTag(key, value) for key, value in tags.items()],
        )
        _end(client, mlflow_id, [record], _STATUSES[record.status])
        # Last, so that a run which a crash left half written is written again.
        self._set_tag(client, spec.run_id, _STATUS, record.status)
        self._set_tag(client, spec.run_id, _MIRRORED, record.finished_at.isoformat())

    def _parent(self, client: MlflowClient, spec: RunSpec, point: GridPoint) -> str:
        key = _point_key(spec)
        if key not in self.known:
            self._create(client, key, point_name(point), {_POINT_ID: key})
        mlflow_id = self.known[key][0]
        if not self._tag(key, _MIRRORED):
            client.log_batch(mlflow_id, params=self._params(key, spec))
            client.set_terminated(mlflow_id)
            self._set_tag(client, key, _MIRRORED, self.manifest.started_at.isoformat())
        return mlflow_id

    def _params(self, key: str, spec: RunSpec, **more: Any) -> list[Param]:
        if key in self.with_params:  # MLflow refuses a change, such as a dataset's new name.
            return []
        params = {"model": spec.model, "dataset": spec.dataset, "text_model": spec.text_model}
        params |= {"split": spec.split, **spec.params, **more}
        for role, model in spec.text.checkpoints.items():
            params |= {f"{role}_revision": model.revision, f"{role}_precision": model.precision}
            params["max_tokens"] = str(spec.text.max_tokens)
        return [Param(name, str(value)) for name, value in params.items()]

    def _metrics(self, record: Record) -> list[Metric]:
        if record.costs is None:
            return []
        # The record's own time, because MLflow drops a repeated metric only if that is equal too.
        at = int(record.finished_at.timestamp() * 1000)
        final = record.scores | record.costs.model_dump(
            exclude={"device", "host"}, exclude_none=True
        )
        final |= record.model_dump(include={"epochs", "best_epoch"}, exclude_none=True)
        curves = under("curve.", self.store.outputs(record.spec.run_id))
        return [Metric(name, value, at, 0) for name, value in final.items()] + [
            Metric(f"curve/{name}", value, at + epoch, epoch)
            for name, curve in curves.items()
            for epoch, value in enumerate(curve.tolist(), start=1)
        ]

    def _create(self, client: MlflowClient, key: str, name: str, tags: dict[str, str]) -> None:
        assert self.experiment_id is not None
        run = client.create_run(self.experiment_id, tags=tags, run_name=name[:250])
        self.known[key] = run.info.run_id, tags

    def _tag(self, key: str, name: str) -> str | None:
        return self.known[key][1].get(name) if key in self.known else None

    def _set_tag(self, client: MlflowClient, key: str, name: str, value: str) -> None:
        mlflow_id, tags = self.known[key]
        client.set_tag(mlflow_id, name, value)
        tags[name] = value


def _end(client: MlflowClient, run: str, records: list[Record], status: str = "FINISHED") -> None:
    """So that the duration shown is that of the training, not of the mirroring."""
    seconds = sum(record.costs.seconds for record in records if record.costs)
    client.set_terminated(run, status, client.get_run(run).info.start_time + int(1000 * seconds))


def _point_key(spec: RunSpec) -> str:
    return digest(spec.graph, spec.model, spec.model_version, spec.text, spec.params, spec.split)


def _without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


def _now_ms() -> int:
    return int(time.time() * 1000)
