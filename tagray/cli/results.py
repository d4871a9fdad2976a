"""Commands that read the run store."""

from typing import Annotated

import typer

from tagray.cli.shell import DEFAULT_STORE, OutputFile, StoreFolder, StudyName, write_or_print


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
    from tagray.report.page import with_page
    from tagray.report.results import Results
    from tagray.store.runs import RunStore
    from tagray.sweep.mirror import Mirror

    store = RunStore.existing(folder)
    links = {}
    for manifest in reversed(store.studies(study)):
        link = Mirror(store, manifest).try_finish(with_page(Results.of(store, manifest)))
        if link is None:
            raise typer.Exit(1)
        links[manifest.name] = link
    for name, link in links.items():
        typer.echo(f"{name}: {link}")
