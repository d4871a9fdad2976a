"""Commands that read the run store."""

from typing import Annotated, Literal

import typer

from tagray.cli.shell import DEFAULT_STORE, OutputFile, StoreFolder, StudyName, write_or_print


def report(
    folder: StoreFolder = DEFAULT_STORE,
    study: StudyName = None,
    format: Literal["table", "csv"] = "table",
) -> None:
    """Print a study's table."""
    from tagray.console import console
    from tagray.report.results import Results
    from tagray.report.terminal import print_results
    from tagray.store.runs import RunStore, study_id

    store = RunStore.existing(folder)
    manifest, *earlier = store.studies(study)
    results = Results.of(store, manifest)
    if format == "csv":
        write_or_print(results.table)
        return
    print_results(results)
    if earlier:
        listed = ", ".join(f"{study_id(other)} ({other.name})" for other in earlier[:10])
        console.print(f"\nEarlier studies, for --study: {listed}")


def runs(folder: StoreFolder = DEFAULT_STORE) -> None:
    """Print every stored run as CSV."""
    from tagray.report.results import runs_table
    from tagray.store.runs import RunStore

    records = RunStore.existing(folder).records().values()
    in_order = sorted(records, key=lambda record: record.finished_at)
    write_or_print(runs_table(in_order))


def splits(
    folder: StoreFolder = DEFAULT_STORE,
    study: StudyName = None,
    output: OutputFile = None,
) -> None:
    """Export a study's splits, for use in other tools."""
    from tagray.report.splits import split_table
    from tagray.store.runs import RunStore

    store = RunStore.existing(folder)
    write_or_print(split_table(store, store.studies(study)[0]), output)


def sync(
    folder: StoreFolder = DEFAULT_STORE,
    study: Annotated[str | None, typer.Option(help="A study's name or id. Default: all.")] = None,
) -> None:
    """Bring MLflow up to date with the run store."""
    from tagray.report.results import Results
    from tagray.store.runs import RunStore
    from tagray.sweep.mirror import Mirror

    store = RunStore.existing(folder)
    links = {}
    for manifest in reversed(store.studies(study)):
        mirror = Mirror(store, manifest)
        if not mirror.try_sync(manifest.run_ids, Results.of(store, manifest).winners["run_id"]):
            raise typer.Exit(1)
        links[manifest.name] = mirror.url
    for name, link in links.items():
        typer.echo(f"{name}: {link}")
