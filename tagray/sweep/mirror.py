"""MLflow as a mirror of the run store: an experiment per study, a parent run per grid point."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tagray.console import console
from tagray.hashing import digest
from tagray.report.results import Results
from tagray.store.records import GridPoint, Manifest, Record, RunSpec
from tagray.store.runs import RunStore, under
from tagray.sweep import mlflow_view as view
from tagray.sweep.tracking import POINT_ID, RUN_ID, Experiment, now_ms, without_password

SYNC_EVERY_S = 5.0
_WITHOUT_LOCKS = (
    " If this disk cannot lock files, as on some NFS and Lustre mounts, first set "
    "MLFLOW_TRACKING_URI to a server, or to sqlite:/// and a file on a local disk."
)
_STATUSES = {"done": "FINISHED", "failed": "FAILED", "pruned": "KILLED"}
_STATUS, _MIRRORED, _WEIGHTS, _SUMMARY = (
    f"tagray.{name}" for name in ("status", "finished_at", "weights", "summary")
)


class Mirror:
    """Brings MLflow up to date with a study's records. Doing so twice changes nothing."""

    def __init__(self, store: RunStore, manifest: Manifest) -> None:
        self.store, self.manifest, self.mlflow = store, manifest, Experiment(manifest.name)

    def sync(self, run_ids: Iterable[str]) -> None:
        """Mirror those of these runs that are stored."""
        with self.mlflow.writing():
            self._sync(self.store.records(run_ids))

    def finish(self, results: Results) -> None:
        """Mirror all runs, the winners' weights, the parents' means and any report."""
        mlflow, store = self.mlflow, self.store
        with mlflow.writing():
            self._sync(records := store.records(results.manifest.run_ids))
            for run_id in results.winners["run_id"]:
                if not mlflow.tag(run_id, _WEIGHTS) and (files := store.weight_files(run_id)):
                    run = mlflow.runs[run_id]
                    for path in (*files, store.record_file(run_id)):
                        mlflow.client.log_artifact(run.mlflow_id, str(path), "model")
                    mlflow.log(run, {_WEIGHTS: f"model/{files[0].name}"})
            # A parent may also have children from another study of this name.
            others = [key for key in mlflow.runs if mlflow.tag(key, RUN_ID) and key not in records]
            children = defaultdict(list)
            for _, record in sorted((store.records(others) | records).items()):
                if record.status == "done":
                    children[_point_key(record.spec)].append(record)
            for key, done in children.items():
                self._summarise(key, done)
            self._log_report(results, digest([r.finished_at.isoformat() for r in records.values()]))

    def try_finish(self, results: Results) -> str | None:
        """The link to the runs, or None after saying what went wrong."""
        try:
            self.finish(results)
        except Exception as error:
            reason = without_password(str(error).strip().partition("\n")[0])[:300]
            console.print(
                f"MLflow was not updated ({reason}). The runs are safe in {self.store.root}, "
                "and `tagray sync` mirrors them later."
                + _WITHOUT_LOCKS
                * self.mlflow.uri.startswith("sqlite")
            )
            return None
        return self.mlflow.url

    @contextmanager
    def live(self) -> Iterator[list[str]]:
        """Yield a list for the ids of ended runs, which a thread mirrors off the training path."""
        ended: list[str] = []
        stop = threading.Event()

        def follow() -> None:
            mirrored = 0
            while not stop.wait(SYNC_EVERY_S):
                # A server may come back. If it does not, `try_finish` says so.
                with suppress(Exception):
                    if new := ended[mirrored:]:
                        self.sync(new)
                        mirrored += len(new)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield ended
        finally:
            stop.set()
        thread.join()

    def _sync(self, records: dict[str, Record]) -> None:
        points = {run[0]: p for p in self.store.resolved(self.manifest).points for run in p.runs}
        for run_id, record in records.items():
            # A finished run stands, even if another store has trained the same one again.
            stands = self.mlflow.tag(run_id, _STATUS) == "done"
            if not stands and self.mlflow.tag(run_id, _MIRRORED) != record.finished_at.isoformat():
                self._log(record, points[run_id])

    def _log(self, record: Record, point: GridPoint) -> None:
        mlflow, spec = self.mlflow, record.spec
        parent = mlflow.run(key := _point_key(spec), view.point_name(point), {POINT_ID: key})
        if not parent.has_params:
            mlflow.end(parent)
            mlflow.log(parent, {}, view.params(spec))
        family = {RUN_ID: spec.run_id, "mlflow.parentRunId": parent.mlflow_id}
        run = mlflow.run(spec.run_id, view.run_name(point, spec), family)
        tags = view.tags(record) | {_STATUS: record.status}
        if record.error or _MIRRORED in run.tags:  # A retry clears the old error.
            tags["tagray.error"] = (record.error or "")[:2000]
        tags[_MIRRORED] = record.finished_at.isoformat()
        curves = under("curve.", self.store.outputs(spec.run_id)) if record.costs else {}
        mlflow.end(run, _seconds([record]), _STATUSES[record.status])
        params = view.params(spec) | {"seed": spec.seed, "ratio": spec.ratio}
        mlflow.log(run, tags, params, view.metrics(record, curves))

    def _summarise(self, key: str, records: list[Record]) -> None:
        state = digest([record.spec.run_id for record in records])
        if (parent := self.mlflow.runs.get(key)) and parent.tags.get(_SUMMARY) != state:
            metrics = [(name, value, now_ms(), 0) for name, value in view.means(records).items()]
            self.mlflow.end(parent, _seconds(records))
            self.mlflow.log(parent, {_SUMMARY: state}, metrics=metrics)

    def _log_report(self, results: Results, state: str) -> None:
        key = f"report-{self.manifest.id}"
        if results.report and self.mlflow.tag(key, _SUMMARY) != state:
            run = self.mlflow.run(key, f"Report {self.manifest.id}", {POINT_ID: key})
            self.mlflow.client.log_artifact(run.mlflow_id, str(results.report))
            self.mlflow.end(run)
            self.mlflow.log(run, {_SUMMARY: state})


def _seconds(records: list[Record]) -> float:
    return sum(record.costs.seconds for record in records if record.costs)


def _point_key(spec: RunSpec) -> str:
    return digest(spec.graph, spec.model, spec.model_version, spec.text, spec.params, spec.split)
