"""The `tagray` command. Each command imports what it needs, so that `--help` is quick."""

from tagray.cli import data, housekeeping, predict, report, results, run, status
from tagray.cli.shell import call, new_app

app = new_app("Hyper-parameter studies of node classifiers on text-attributed graphs.")
for command in (
    run.run,
    report.report,
    results.runs,
    predict.predict,
    results.splits,
    results.sync,
    status.status,
    data.models,
    data.datasets,
    housekeeping.cache,
    housekeeping.init,
):
    app.command()(command)


def main() -> None:
    call(app, prog_name="tagray")
