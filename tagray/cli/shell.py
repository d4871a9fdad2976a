"""What every command shares: how it starts, and how it reports a user's mistake."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tagray.errors import TagrayError

if TYPE_CHECKING:
    from pandas import DataFrame

StoreFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The run store.")]
StudyName = Annotated[str | None, typer.Option(help="A study's name or id. Default: the latest.")]
OutputFile = Annotated[
    Path | None, typer.Option(help="A .csv, .parquet or .jsonl file. Default: CSV on stdout.")
]
DEFAULT_STORE = Path("results")


def new_app(help_text: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help_text, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )


def call(app: typer.Typer, **settings: Any) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Batch jobs often run in an ASCII locale.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(**settings)
    except (TagrayError, OSError) as error:
        typer.secho(f"Error: {error}", fg="red", err=True)
        sys.exit(2)


def write_or_print(table: DataFrame, output: Path | None = None) -> None:
    from tagray.report.export import to_csv, write_table

    if output is None:
        typer.echo(to_csv(table), nl=False)
    else:
        write_table(table, output)
        typer.echo(f"Wrote {len(table):,} rows to {output}.", err=True)
