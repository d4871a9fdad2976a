"""The whole report as one HTML file, which refers to nothing outside it."""

import re
from base64 import b64encode
from dataclasses import replace

from jinja2 import Environment, PackageLoader

from tagray.console import console
from tagray.files import write_bytes
from tagray.report import tables
from tagray.report.analysis import Analysis
from tagray.report.results import Results


def html(analysis: Analysis, layout: tables.Layout | None = None, published: bool = False) -> str:
    from tagray.report.plots import plots  # matplotlib is slow to import.

    parts = {name: list(part(analysis)) for name, part in tables.PARTS.items()}
    images = [(plot, b64encode(plot.render("png", dpi=130)).decode()) for plot in plots(analysis)]
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template("page.html").render(
        manifest=analysis.study.manifest,
        statuses=analysis.study.runs["status"].value_counts().to_dict(),
        results=list(tables.results(analysis, layout, published)),
        images=images,
        **parts,
    )


def with_page(results: Results) -> Results:
    """Put the study's report in its store, unless the one there is newer than all of its runs."""
    store, manifest = results.store, results.manifest
    name = re.sub(r"[^\w.-]+", "-", manifest.name, flags=re.ASCII)[:60]
    path = store.root / "reports" / f"{name}-{manifest.id}.html"
    written = (store.record_file(run_id).stat().st_mtime for run_id in manifest.run_ids)
    try:
        is_whole = path.exists() and path.read_bytes().endswith(b"</html>")
        if not (results.complete and is_whole) or path.stat().st_mtime <= max(written):
            write_bytes(path, html(Analysis(results, manifest.metric)).encode())
    except Exception as error:  # It must not hide a finished table.
        console.print(f"The HTML report was not written ({error}). `tagray report` tries again.")
        return results
    return replace(results, report=path)
