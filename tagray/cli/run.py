"""`tagray run`, whose options are also those of every sweep script."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tagray.cli.shell import call, new_app

if TYPE_CHECKING:
    from tagray.sweep.study import Study


def _option(name: str, metavar: str | None, help_text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help_text, show_default=False)


Texts = list[str] | None
_AXIS = "[METHOD.]KEY=V1,V2"


def run(
    context: typer.Context,
    models: Annotated[
        Texts, _option("--model", "NAME|FILE.py:Class", "A method. Repeatable.")
    ] = None,
    datasets: Annotated[
        Texts, _option("--dataset", "NAME|PATH", "Repeatable. Default: scipy.")
    ] = None,
    lms: Annotated[
        Texts, _option("--lm", "ID|PATH", "The LM of methods that use one. Repeatable.")
    ] = None,
    features: Annotated[
        Texts,
        _option("--features", "KIND", "tfidf, bow, given, a model or FILE.npy. Repeatable."),
    ] = None,
    writer: Annotated[
        str | None,
        _option("--writer", "ID|URL#MODEL", "Writes relations and explanations. Default: --lm."),
    ] = None,
    precision: Annotated[
        Literal["fp32", "bf16", "fp16", "int8", "nf4"] | None,
        _option("--precision", None, "Of the LMs. Default: what suits the device."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        _option("--max-tokens", "N", "Where texts are cut. Default: 512, and 48 for scipy."),
    ] = None,
    seeds: Annotated[str | None, _option("--seeds", "0,1,2", "Default: 0,1,2,3,4.")] = None,
    ratios: Annotated[
        str | None, _option("--ratios", "0.1,0.6|all", "Shares of labelled nodes to train on.")
    ] = None,
    split: Annotated[
        Literal["random", "fixed", "own"] | None,
        _option("--split", None, "Default: own for OGB and a split column, else random."),
    ] = None,
    grid: Annotated[
        Texts, _option("--set", _AXIS, "An axis that validation chooses from. Repeatable.")
    ] = None,
    compare: Annotated[
        Texts, _option("--compare", _AXIS, "An axis with a row per value. Repeatable.")
    ] = None,
    ablate: Annotated[
        Texts, _option("--ablate", _AXIS, "A row per value, changing nothing else. Repeatable.")
    ] = None,
    tune: Annotated[bool, _option("--tune", None, "Add each method's default grid.")] = False,
    samples: Annotated[
        int | None, _option("--samples", "N", "The most settings that a row tries.")
    ] = None,
    searcher: Annotated[
        Literal["optuna"] | None, _option("--searcher", None, "Chooses settings from past ones.")
    ] = None,
    scheduler: Annotated[
        Literal["asha"] | None, _option("--scheduler", None, "Stops poor settings early.")
    ] = None,
    portfolio_minutes: Annotated[
        float | None,
        _option("--portfolio-minutes", "N", "Add the portfolio's methods that fit in this time."),
    ] = None,
    ensemble: Annotated[
        bool, _option("--ensemble", None, "Add a row that mixes the best runs.")
    ] = False,
    metric: Annotated[
        Literal["accuracy", "macro-f1"] | None,
        _option("--metric", None, "What selects epochs and settings. Default: accuracy."),
    ] = None,
    executor: Annotated[
        Literal["auto", "plain", "stacked"] | None,
        _option("--executor", None, "Default: stacked on a GPU, plain on a CPU."),
    ] = None,
    name: Annotated[str | None, _option("--name", "STUDY", "The study's name.")] = None,
    out: Annotated[Path | None, _option("--out", "DIR", "The run store. Default: results.")] = None,
    dry_run: Annotated[bool, _option("--dry-run", None, "Only show the plan.")] = False,
    fetch: Annotated[bool, _option("--fetch", None, "Only download what it needs.")] = False,
    prepare: Annotated[
        bool, _option("--prepare", None, "Only build its label-free stages.")
    ] = False,
) -> None:
    """Run a study, training only what the run store lacks."""
    from tagray.console import console
    from tagray.sweep import driver
    from tagray.sweep.remote import Detached

    study = _study(context.obj, context.params)
    if dry_run:
        driver.estimate(driver.show(study))
    elif fetch:
        driver.fetch_all(study)
    else:
        try:
            driver.prepare_study(study) if prepare else _run_and_report(study)
        except KeyboardInterrupt as interrupt:
            if not isinstance(interrupt, Detached):
                console.print(
                    "Interrupted. Finished work is kept, and the same command continues it."
                )
            raise typer.Exit(130) from None


def run_script(declared: Study) -> None:
    app = new_app()
    app.command(help=f"Run the study {declared.name}. Options override its declaration.")(run)
    call(app, obj=declared)


def _study(declared: Study | None, params: dict[str, Any]) -> Study:
    from tagray.sweep.axes import parse_axes
    from tagray.sweep.study import Study

    modes = ("dry_run", "fetch", "prepare")
    options = {
        key: value
        for key, value in params.items()
        if key not in modes and value is not False and value not in (None, (), [])
    }
    for key in options.keys() & {"seeds", "ratios"}:
        options[key] = [value.strip().lower() for value in options[key].split(",")]
    for key in options.keys() & {"grid", "compare", "ablate"}:
        options[key] = parse_axes(options[key])
    if declared is not None:
        return declared.overridden(**options)
    return Study(**options)


def _run_and_report(study: Study) -> None:
    from tagray.cli.report import show
    from tagray.report.analysis import Analysis
    from tagray.report.terminal import output

    results = study.run()
    show(Analysis(results, results.manifest.metric))
    if results.report:
        output().print(f"\nReport: {results.report}", soft_wrap=True)
    if results.mlflow_url:
        from tagray.sweep.tracking import how_to_open

        output().print(how_to_open(results.mlflow_url), soft_wrap=True)
    if not results.complete:
        raise typer.Exit(1)
