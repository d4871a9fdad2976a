"""`tagray status`"""

from typing import TYPE_CHECKING, Annotated

import typer

from tagray.errors import unknown

if TYPE_CHECKING:
    from tagray.slurm.state import ClusterState


def status(
    stop: Annotated[str | None, typer.Option(metavar="SWEEP", help="Stop this sweep.")] = None,
) -> None:
    """Show each cluster's nodes, why any are queued, and its sweeps' progress."""
    from tagray.slurm.state import ClusterState
    from tagray.slurm.sweeps import active_sweeps

    clusters = ClusterState.launched()
    if stop is not None:
        owners = {sweep: cluster for cluster in clusters for sweep in active_sweeps(cluster)}
        if stop not in owners:
            raise unknown("sweep", stop, owners)
        owners[stop].write(f"sweeps/{stop}/stop", True)
        typer.echo(f"Asked {stop} to stop. Its finished runs are kept.")
    elif not clusters:
        typer.echo("No cluster is up. `ray up cluster.yaml` starts one.")
    else:
        for cluster in clusters:
            _show(cluster)


def _show(cluster: ClusterState) -> None:
    from tagray.report.terminal import print_rows
    from tagray.slurm.schedulers import scheduler_of
    from tagray.slurm.sweeps import active_sweeps
    from tagray.store.runs import RunStore

    jobs = scheduler_of(cluster).jobs()
    typer.echo(f"Cluster {cluster.name} (logs in {cluster.log('').parent})")
    if problem := cluster.read("problem"):
        typer.echo(problem)
    if not jobs:
        typer.echo("It has no jobs. `ray up` starts it again, and `ray down` forgets it.")
        return
    print_rows(
        ["job", "type", "state", "node or reason", "time left"],
        [
            (
                number,
                tags.get("ray-user-node-type", ""),
                job.state.lower(),
                job.node or job.reason,
                job.time_left,
            )
            for number, job in sorted(jobs.items())
            for tags in [cluster.read(f"tags/{number}") or {}]
        ],
    )
    for sweep, about in active_sweeps(cluster).items():
        store = RunStore.at(about["out"])
        run_ids = store.resolved(store.studies(about["study"])[0]).run_ids
        done = sum(record.status != "failed" for record in store.records(run_ids).values())
        typer.echo(
            f"Sweep {sweep}: {about['name']}, {done} of {len(run_ids)} runs, in {store.root}"
        )
