"""`tagray report`"""

import re
from contextlib import redirect_stdout
from enum import StrEnum
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tagray.cli.shell import DEFAULT_STORE, StoreFolder, StudyName
from tagray.errors import TagrayError

if TYPE_CHECKING:
    from tagray.report.analysis import Analysis
    from tagray.report.tables import Layout, Table

Part = StrEnum("Part", "results problems comparisons costs settings members recall all")
Format = Literal["table", "csv", "markdown", "latex", "html"]
_BY_ENDING: dict[str, Format] = {".csv": "csv", ".md": "markdown", ".tex": "latex", ".html": "html"}


def report(
    folder: StoreFolder = DEFAULT_STORE,
    study: StudyName = None,
    format: Annotated[
        Format | None, typer.Option(help="Default: by the ending of --output, or else table.")
    ] = None,
    parts: Annotated[
        list[Part] | None, typer.Option("--part", help="Repeatable. HTML has them all.")
    ] = None,
    layout: Annotated[
        Literal["ratios", "datasets", "long"] | None,
        typer.Option(help="Columns of ratios or of datasets, or a row per method and ratio."),
    ] = None,
    metric: Annotated[
        Literal["accuracy", "macro-f1"] | None,
        typer.Option(help="The score to show. Default: the one that chose the winners."),
    ] = None,
    published: Annotated[
        bool, typer.Option("--published", help="Add the two papers' figures.")
    ] = False,
    output: Annotated[Path | None, typer.Option(help="A file. Default: stdout.")] = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the plots here, as PNG and PDF.")
    ] = None,
) -> None:
    """A study's tables, tests, costs and plots."""
    from tagray.console import console
    from tagray.report.analysis import Analysis
    from tagray.report.export import write_file
    from tagray.report.results import Results
    from tagray.store.runs import RunStore

    store = RunStore.existing(folder)
    manifest, *earlier = store.studies(study)
    analysis = Analysis(Results.of(store, manifest), metric or manifest.metric)
    format = format or _BY_ENDING.get(output.suffix.lower() if output else "", "table")
    names = [part.value for part in parts or ()]
    if output:
        with redirect_stdout(text := StringIO()):
            show(analysis, format, names, layout, published)
        write_file(text.getvalue().encode(), output)
        console.print(f"Wrote {output}.")
    else:
        show(analysis, format, names, layout, published)
    if plots:
        _write_plots(analysis, plots)
    if earlier and format == "table":
        listed = ", ".join(f"{other.id} ({other.name})" for other in earlier[:10])
        console.print(f"\nEarlier studies, for --study: {listed}")


def show(
    analysis: Analysis,
    format: Format = "table",
    parts: list[str] | None = None,
    layout: Layout | None = None,
    published: bool = False,
) -> None:
    if format == "html":
        from tagray.report.page import html

        print(html(analysis, layout, published))
    elif format == "csv":
        from tagray.report.export import to_csv

        [part, *more] = parts or ["results"]
        if more or part == "all":
            raise TagrayError("A CSV file holds one table. Name a single --part.")
        if part == "results" and (layout or published):
            from tagray.report.markup import csv

            print("\n".join(map(csv, _tables(analysis, [part], layout, published))), end="")
        else:
            print(to_csv(getattr(analysis, part)), end="")
    elif format == "table":
        from tagray.report.terminal import print_table

        is_tuned = (analysis.study.runs["tuned"] != "").any()
        usual = ["results", *["settings"] * bool(is_tuned), "problems"]
        for table in _tables(analysis, parts or usual, layout, published):
            print_table(table)
    else:
        from tagray.report import markup

        found = _tables(analysis, parts or ["results"], layout, published)
        print("\n".join(map(getattr(markup, format), found)), end="")


def _tables(
    analysis: Analysis, parts: list[str], layout: Layout | None, published: bool
) -> list[Table]:
    from tagray.report.tables import PARTS, results

    return [
        table
        for part in (["results", *PARTS] if "all" in parts else dict.fromkeys(parts))
        for table in (
            PARTS[part](analysis) if part in PARTS else results(analysis, layout, published)
        )
    ]


def _write_plots(analysis: Analysis, folder: Path) -> None:
    from tagray.console import console
    from tagray.report.export import write_file
    from tagray.report.plots import plots

    stems: dict[str, str] = {}
    for plot in plots(analysis):
        stem = re.sub(r"[^\w-]+", "-", plot.dataset)[:100].strip("-") or "dataset"
        while stems.setdefault(stem.lower(), plot.dataset) != plot.dataset:
            stem += "_"
        for kind in ("png", "pdf"):
            write_file(plot.render(kind), path := folder / f"{stem}-{plot.name}.{kind}")
        console.print(f"Wrote {path} and .png.")
