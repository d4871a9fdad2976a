"""`tagray predict`"""

from pathlib import Path
from typing import Annotated

import typer

from tagray.cli.shell import DEFAULT_STORE, OutputFile, StoreFolder, StudyName, write_or_print


def predict(
    folder: StoreFolder = DEFAULT_STORE,
    output: OutputFile = None,
    study: StudyName = None,
    dataset: Annotated[str | None, typer.Option(help="Which of the study's datasets.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Which method. Default: each seed's best on validation.")
    ] = None,
    graph: Annotated[
        str | None, typer.Option(metavar="PATH", help="Label this graph with the saved weights.")
    ] = None,
    features: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="The node vectors of --graph.")
    ] = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="Train the chosen settings on all known labels.")
    ] = False,
) -> None:
    """Label every node: id, label, confidence, given_label."""
    from tagray.predict.labelling import label_nodes
    from tagray.report.export import check_writable

    if output:
        check_writable(output)
    prediction = label_nodes(
        folder,
        study=study,
        dataset=dataset,
        model=model,
        graph=graph,
        features=features,
        refit=refit,
    )
    write_or_print(prediction.table, output)
    typer.echo(prediction.summary(), err=output is None)
