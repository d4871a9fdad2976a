"""The whole report as one HTML file, which refers to nothing outside it."""

import re
from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader

from tagray.files import atomic
from tagray.report import tables
from tagray.report.analysis import Analysis
from tagray.report.plots import plots
from tagray.report.results import Results


def html(analysis: Analysis, layout: tables.Layout | None = None, published: bool = False) -> str:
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


def write_page(results: Results) -> Path:
    """Put the study's report in its store, unless the one there is newer than all of its runs."""
    store, manifest = results.store, results.manifest
    name = re.sub(r"[^\w.-]+", "-", manifest.name, flags=re.ASCII)[:60]
    path = store.root / "reports" / f"{name}-{manifest.id}.html"
    records = [store.record_file(run_id) for run_id in manifest.run_ids]
    is_current = results.complete and path.exists()
    if not is_current or path.stat().st_mtime <= max(file.stat().st_mtime for file in records):
        with atomic(path) as scratch:
            scratch.write_text(html(Analysis(results, manifest.metric)), encoding="utf-8")
    return path
