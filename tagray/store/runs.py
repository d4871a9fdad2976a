"""The run store, which is the record of every study. docs/store.md describes its files."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import SoftFileLock
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from tagray.console import console
from tagray.data.graph import TextGraph
from tagray.data.saved import read_graph, write_graph
from tagray.errors import DiskFull, TagrayError, unknown
from tagray.files import (
    DAY_S,
    discard_abandoned,
    is_whole,
    opens,
    refresh,
    write_arrays,
    write_bytes,
)
from tagray.hashing import digest
from tagray.store.records import ENSEMBLE, Decided, GridPoint, Manifest, Record, RunSpec
from tagray.store.upkeep import mark_used

FORMAT = 1
_LOCK_TIMEOUT_S = 10
Arrays = dict[str, np.ndarray]
FittedArrays = Mapping[str, tuple[str, Arrays]]
"""By role, the hash of a fitted stage's arrays, and the arrays."""


@dataclass(frozen=True)
class RunStore:
    root: Path

    @classmethod
    def at(cls, folder: str | Path) -> RunStore:
        """The store in `folder`, which need not exist yet."""
        store = cls(Path(folder).expanduser().resolve())
        nearest = next(path for path in (store.root, *store.root.parents) if path.exists())
        if not nearest.is_dir():
            raise TagrayError(f"The run store cannot be at {folder}: {nearest} is not a folder.")
        try:
            found = int(json.loads(store._marker.read_bytes())["format"]) if store.exists() else 0
        except ValueError, LookupError, TypeError:
            raise TagrayError(
                f"{store._marker} is damaged. Delete it and start the study again, which trains "
                "nothing twice."
            ) from None
        if found > FORMAT:
            raise TagrayError(
                f"{folder} is in format {found}, and this tagray reads up to {FORMAT}. Upgrade it."
            )
        return store

    @classmethod
    def existing(cls, folder: str | Path) -> RunStore:
        store = cls.at(folder)
        if not store.exists():
            raise TagrayError(f"{folder} holds no study. Name the folder that --out was given.")
        return store

    def exists(self) -> bool:
        return self._marker.exists()

    @property
    def _marker(self) -> Path:
        return self.root / "tagray-store.json"

    def add_study(self, manifest: Manifest, graphs: Iterable[TextGraph]) -> None:
        if not self.exists():
            write_bytes(self._marker, json.dumps({"format": FORMAT}).encode())
        discard_abandoned(self.root, "*/.partial-*", time.time() - DAY_S)
        discard_abandoned(self.root, ".tune-*", time.time() - 30 * DAY_S)  # A sweep may queue.
        for graph in graphs:
            if not is_whole(folder := self.root / "graphs" / graph.key):
                write_graph(graph, folder)
        path = self.root / "studies" / f"{manifest.id}.json"
        write_bytes(path, manifest.model_dump_json().encode())

    def graph(self, key: str) -> TextGraph:
        if not is_whole(folder := self.root / "graphs" / key):
            raise TagrayError(f"{folder} is damaged. Start the study again, which restores it.")
        return read_graph(folder)

    def manifests(self) -> list[Manifest]:
        """The latest first."""
        manifests = []
        for path in (self.root / "studies").glob("*.json"):
            try:
                manifests.append(Manifest.model_validate_json(path.read_bytes()))
            except ValidationError:
                console.print(f"{path} is damaged, and left out until its study is started again.")
        return sorted(manifests, key=lambda manifest: manifest.started_at, reverse=True)

    def studies(self, study: str | None) -> list[Manifest]:
        """The manifests with this name or id, or else all of them. The latest first."""
        manifests = self.manifests()
        found = [m for m in manifests if study in (None, m.name) or study == m.id]
        if not found:
            raise unknown("study", study or "", {manifest.name for manifest in manifests})
        return found

    def decided(self, key: str) -> Decided:
        with suppress(FileNotFoundError, ValidationError):
            return Decided.model_validate_json((self.root / "decided" / f"{key}.json").read_bytes())
        return Decided()

    def decide(self, key: str, decided: Decided) -> None:
        write_bytes(self.root / "decided" / f"{key}.json", decided.model_dump_json().encode())

    def resolved(self, manifest: Manifest) -> Manifest:
        """With a point for each run that a search or an ensemble has chosen, or has yet to."""
        refresh(self.root / "decided")
        points = [own for point in manifest.points for own in self._resolved(point)]
        return manifest.model_copy(update={"points": points})

    def _resolved(self, point: GridPoint) -> Iterator[GridPoint]:
        if not point.undecided:
            yield point
            return
        settled = {"undecided": 0, "searched": point.model != ENSEMBLE}
        for key, seed, ratio in point.runs:
            decided = self.decided(key)
            chosen = {each.run_id: each.tuned for each in decided.tried}
            left = () if decided.ended else range(len(chosen), point.undecided)
            chosen |= {f"{key}-{place}": {} for place in left}
            for run_id, tuned in chosen.items():
                own = {"tuned": tuned, "runs": [(run_id, seed, ratio)]}
                yield point.model_copy(update=settled | own)

    def add_run(
        self,
        record: Record,
        outputs: Arrays | None = None,
        weights: Arrays | None = None,
        fitted: FittedArrays | None = None,
    ) -> None:
        """The record goes last, so a run is either whole or absent."""
        run_id = record.spec.run_id
        if weights is not None and not self.is_done(run_id):
            self.add_weights(run_id, weights, fitted or {})
        with self._only_writer(run_id):
            if not self.is_done(run_id):  # Another sweep may have finished it meanwhile.
                size = write_arrays(self._outputs(run_id), outputs) if outputs else None
                record = record.model_copy(update={"output_bytes": size})
                write_bytes(self.record_file(run_id), record.model_dump_json().encode())

    @contextmanager
    def _only_writer(self, run_id: str) -> Iterator[None]:
        """A lock by a file's presence, which works on any disk. One held for long is a dead one."""
        lock = SoftFileLock(path := self.root / "outputs" / f".{run_id}.lock")
        with suppress(OSError):
            lock.acquire(timeout=_LOCK_TIMEOUT_S)
        try:
            yield
        finally:
            lock.release() if lock.is_locked else path.unlink(missing_ok=True)

    def add_weights(self, run_id: str, weights: Arrays, fitted: FittedArrays) -> None:
        """A fitted stage may be a whole language model, so the runs that share it share a file."""
        keys = {
            f"fitted.{r}": np.frombuffer(key.encode(), np.uint8) for r, (key, _) in fitted.items()
        }
        write_arrays(self.weights_file(run_id), weights | keys)
        for key, arrays in fitted.values():
            mark_used(path := self._fitted_file(key))  # For `delete_weights` to see.
            if not opens(path):
                write_arrays(path, arrays)

    def weights(self, run_id: str) -> Arrays:
        """All that labelling a new graph needs, as `model.NAME` and `fitted.ROLE.NAME`."""
        return load_file(self.weights_file(run_id)) | {
            f"fitted.{role}.{name}": array
            for role, path in self._fitted_files(run_id).items()
            for name, array in load_file(path).items()
        }

    def weight_files(self, run_id: str) -> list[Path]:
        """The run's own and those that it shares, or none if any is gone or damaged."""
        paths = [self.weights_file(run_id), *self._fitted_files(run_id).values()]
        return paths if all(map(opens, paths)) else []

    def delete_weights(self, run_ids: Iterable[str]) -> None:
        """Also the fitted stages that no other run uses."""
        paths = list((self.root / "fitted").glob("*.safetensors"))
        touched, unused = {path: _touched_ns(path) for path in paths}, set(paths)
        for run_id in run_ids:
            self.weights_file(run_id).unlink(missing_ok=True)
        for path in (self.root / "weights").glob("*.safetensors"):
            unused -= {*self._fitted_files(path.stem).values()}
        for path in unused:
            if _touched_ns(path) == touched[path]:
                path.unlink(missing_ok=True)

    def _fitted_files(self, run_id: str) -> dict[str, Path]:
        with (
            suppress(FileNotFoundError, SafetensorError),
            safe_open(self.weights_file(run_id), "np") as file,
        ):
            names = under("fitted.", {name: name for name in file.keys()})  # noqa: SIM118
            return {
                r: self._fitted_file(file.get_tensor(n).tobytes().decode())
                for r, n in names.items()
            }
        return {}

    def _fitted_file(self, key: str) -> Path:
        return self.root / "fitted" / f"{Path(key).name}.safetensors"

    def add_failures(self, runs: Iterable[RunSpec], cause: BaseException | str) -> None:
        if isinstance(cause, DiskFull):  # No fault of the runs.
            raise cause
        if not isinstance(cause, str | TagrayError):
            cause = f"{type(cause).__name__}: {cause}"
        for run in runs:
            self.add_run(Record(spec=run, status="failed", error=str(cause)))

    def forget(self, run_ids: Iterable[str], *statuses: str) -> None:
        """Before a retry, so that from then on a record means that the run has ended."""
        for run_id, record in self.records(run_ids).items():
            if record.status in statuses:
                self.record_file(run_id).unlink(missing_ok=True)

    def record(self, run_id: str) -> Record | None:
        """None if the run is absent or damaged. Either way it is trained again."""
        return self.records([run_id]).get(run_id)

    def records(self, run_ids: Iterable[str] | None = None) -> dict[str, Record]:
        """Those of `run_ids` that are stored, or else all."""
        if run_ids is None:
            run_ids = sorted(path.stem for path in (self.root / "runs").glob("*.json"))
        refresh(folder := self.root / "runs")
        records = {}
        for run_id in run_ids:
            with suppress(FileNotFoundError, ValidationError):
                record = Record.model_validate_json((folder / f"{run_id}.json").read_bytes())
                size = record.output_bytes
                if size is None or size == self._outputs(run_id).stat().st_size:
                    records[run_id] = record
        return records

    def is_done(self, run_id: str) -> bool:
        record = self.record(run_id)
        return record is not None and record.status == "done"

    def outputs(self, run_id: str) -> dict[str, Any]:
        """`probabilities`, the split's nodes, and the curves under `curve.NAME`."""
        return load_file(self._outputs(run_id))

    def record_file(self, run_id: str) -> Path:
        return self.root / "runs" / f"{run_id}.json"

    def weights_file(self, run_id: str) -> Path:
        return self.root / "weights" / f"{run_id}.safetensors"

    def notes_file(self, run_id: str) -> Path:
        return self.root / "notes" / f"{run_id}.csv"

    def checkpoint_file(self, run_ids: Sequence[str], stacked: bool) -> Path:
        """Of runs that are trained at once. Its name starts with the first one's id."""
        return self.root / "checkpoints" / f"{run_ids[0]}-{digest(run_ids, stacked)}.safetensors"

    def last_checkpoint_ns(self, run_id: str) -> int:
        paths = (self.root / "checkpoints").glob(f"{run_id}-*")
        return max((path.stat().st_mtime_ns for path in paths), default=0)

    def _outputs(self, run_id: str) -> Path:
        return self.root / "outputs" / f"{run_id}.safetensors"


def under[Value](prefix: str, arrays: Mapping[str, Value]) -> dict[str, Value]:
    """The arrays whose names start with `prefix`, by the rest of their names."""
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


def _touched_ns(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None
