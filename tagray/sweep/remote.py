"""Running a study on the cluster that `ray up` started, and following it from the login node."""

import json
import os
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub.constants import HF_HUB_CACHE

from tagray.console import console
from tagray.data.saved import read_graph, write_graph
from tagray.errors import TagrayError, unknown
from tagray.files import cache_root
from tagray.hashing import digest, fields_of
from tagray.models.user.source import local_folders
from tagray.slurm import sweeps
from tagray.slurm.schedulers import SMALLER_JOB, scheduler_of
from tagray.slurm.state import ClusterState, user_home
from tagray.sweep.searchers import is_tune_object, packed, unpacked
from tagray.sweep.study import Study

if TYPE_CHECKING:
    from tagray.sweep.plan import Plan

_LOOK_AT_QUEUE_EVERY_S = 15


def find_cluster() -> ClusterState | None:
    """The one that TAGRAY_CLUSTER names, or that was started in this folder, or the only one."""
    wanted, clusters = os.environ.get("TAGRAY_CLUSTER"), ClusterState.launched()
    if wanted == "none" or os.environ.get("RAY_ADDRESS"):
        return None
    if wanted:
        names = [cluster.name for cluster in clusters]
        if wanted not in names:
            raise unknown("cluster", wanted, [*names, "none"], "TAGRAY_CLUSTER names it.")
        return ClusterState.named(wanted)
    # A one-machine cluster that has gone, as after a reboot, is as good as none.
    clusters = [c for c in clusters if c.read("launch")["slurm"] or is_up(c)]
    here = [c for c in clusters if c.read("launch")["folder"] == str(Path.cwd())] or clusters
    if len(here) > 1:
        listed = ", ".join(cluster.name for cluster in here)
        raise TagrayError(f"Several clusters are up: {listed}. Choose with TAGRAY_CLUSTER=NAME.")
    return here[0] if here else None


def on_login_node() -> bool:
    return bool(shutil.which("sbatch")) and "SLURM_JOB_ID" not in os.environ


def launch_settings() -> dict[str, Any] | None:
    """What `ray up` recorded of the cluster that this process is on, or would send a sweep to."""
    name = os.environ.get("TAGRAY_CLUSTER")
    cluster = ClusterState.named(name) if name and os.environ.get("RAY_ADDRESS") else find_cluster()
    return cluster.read("launch") if cluster else None


def is_up(cluster: ClusterState) -> bool:
    if (head := cluster.read("head")) is None:
        return False
    with suppress(TagrayError):  # A failing squeue says nothing about the head.
        job = scheduler_of(cluster).jobs().get(head["job"])
        return job is not None and not job.ending
    return True


def run_on_cluster(cluster: ClusterState, plan: Plan, prepare: bool) -> None:
    """Start the sweep unless it is running, and return when it has ended."""
    _require_head(cluster)
    cluster.require_same_python()
    about = {
        "name": plan.manifest.name,
        "study": plan.manifest.id,
        "out": str(plan.store.root),
    }
    sweep = digest(about, prepare)[:8]
    if sweeps.is_active(cluster, sweep):
        console.print(f"Attaching to the sweep that is running on the cluster {cluster.name}.")
    else:
        console.print(f"Running on the cluster {cluster.name}. Logging out will not stop it.")
        _submit(cluster, sweep, about, plan, prepare)
    try:
        status = _follow(cluster, sweep)
    except KeyboardInterrupt:
        console.print(
            f"\nThe sweep is still running on the cluster {cluster.name}. The same command "
            f"attaches to it, `tagray status --stop {sweep}` stops it, and `ray down` ends all."
        )
        raise Detached from None
    if status:
        cause = "was stopped" if status == sweeps.INTERRUPTED else f"ended with status {status}"
        raise TagrayError(f"The sweep {cause}. The same command continues it.")


class Detached(KeyboardInterrupt):
    """Ctrl-C has ended the watching, and not the sweep."""


def _require_head(cluster: ClusterState) -> None:
    if not is_up(cluster):
        raise TagrayError(
            f"The head of the cluster {cluster.name} is not running. Finished runs are kept: after "
            "`ray up`, the same command continues. To run on this machine instead, use `ray down` "
            "or TAGRAY_CLUSTER=none."
        )


def _submit(
    cluster: ClusterState, sweep: str, about: dict[str, str], plan: Plan, prepare: bool
) -> None:
    from tagray.data.load import load_graph

    datasets: list[Any] = []
    for place, source in enumerate(plan.study.datasets):
        if not isinstance(source, str | os.PathLike):  # It exists only in this process.
            graph = load_graph(source)
            folder = cluster.folder / "sweeps" / sweep / f"{place}-{graph.key}"
            write_graph(graph, folder)
            source = {"saved": folder}
        datasets.append(source)
    declared = json.dumps(fields_of(replace(plan.study, datasets=datasets)), default=_as_json)
    cluster.write(f"sweeps/{sweep}/study", json.loads(declared))
    environment = {k: v for k, v in os.environ.items() if k.startswith(("MLFLOW_", "TAGRAY_"))}
    environment |= {"HOME": str(user_home()), "TAGRAY_CACHE": str(cache_root())}
    environment["HF_HUB_CACHE"] = HF_HUB_CACHE
    if plan.manifest.sources:  # The head must find the same local files.
        folders = [os.environ.get("PYTHONPATH"), *map(str, local_folders(sys.path))]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    arguments = ["-m", __name__, cluster.name, sweep, plan.manifest.id, *(["--prepare"] * prepare)]
    call = {"arguments": arguments, "folder": str(Path.cwd()), "environment": environment}
    sweeps.request(cluster, sweep, about, call)


def _as_json(value: Any) -> Any:
    return {"tune": packed(value)} if is_tune_object(value) else str(value)


def _from_json(entry: dict[str, Any]) -> Any:
    return unpacked(entry["tune"]) if entry.keys() == {"tune"} else entry


def _follow(cluster: ClusterState, sweep: str) -> int:
    shown, looked_at, queued = 0, time.monotonic(), set[tuple[str, str]]()
    while True:
        status = cluster.read(f"sweeps/{sweep}/exit")
        # Opened anew each time, which is what makes NFS show what another machine has written.
        with sweeps.output_file(cluster, sweep).open("rb") as output:
            output.seek(shown)
            lines = b"".join(output.read().rpartition(b"\n")[:2])
        shown += len(lines)
        console.print(lines.decode(errors="replace"), end="")
        if status is not None:
            return status
        if time.monotonic() - looked_at > _LOOK_AT_QUEUE_EVERY_S or cluster.read("head") is None:
            _require_head(cluster)
            if problem := cluster.read("problem"):
                cluster.write(f"sweeps/{sweep}/stop", True)
                raise TagrayError(problem)
            _show_queue(cluster, queued)
            looked_at = time.monotonic()
        time.sleep(0.3)


def _show_queue(cluster: ClusterState, shown: set[tuple[str, str]]) -> None:
    with suppress(TagrayError):
        for number, job in scheduler_of(cluster).jobs().items():
            if job.state == "PENDING" and (number, job.reason) not in shown:
                shown.add((number, job.reason))
                hopeless = f" It will never start. {SMALLER_JOB}" if job.never_starts else ""
                console.print(f"Worker {number} is queued ({job.reason}).{hopeless}")


def _main(name: str, sweep: str, study_id: str, *flags: str) -> None:
    """On the head."""
    from tagray.sweep.driver import work_here

    declared = ClusterState.named(name).read(f"sweeps/{sweep}/study")
    declared = json.loads(json.dumps(declared), object_hook=_from_json)
    declared["datasets"] = [
        read_graph(Path(source["saved"])) if isinstance(source, dict) else source
        for source in declared["datasets"]
    ]
    try:
        work_here(Study(**declared), study_id, prepare=bool(flags))
    except KeyboardInterrupt:
        sys.exit(sweeps.INTERRUPTED)
    except TagrayError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
