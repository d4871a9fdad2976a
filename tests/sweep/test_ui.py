"""The real MLflow UI, in headless Chromium."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import needs, server, tagray, toy_graph, write_folder

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]


def test_the_printed_link_shows_the_runs_and_a_run_shows_its_curves():
    from playwright.sync_api import expect, sync_playwright

    needs(chromium := shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    options = ["--model=gcn", "--model=mlp", "--seeds=0,1", "--ratios=0.2,0.6", "--set=epochs=30"]
    done = tagray("run", *options, "--dataset", write_folder(toy_graph(noise=0.5), Path("toy")))
    [link] = re.findall(r"http://127.0.0.1:5000\S+", done.stdout)
    expect.set_options(timeout=90_000)

    ui = ["-m", "mlflow", "ui", "--workers=1"]
    with (
        server(ui, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as port,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1900, "height": 1000})
        page.set_default_timeout(90_000)
        page.goto(link.replace(":5000", f":{port}"))
        parents = page.get_by_role("link", name=re.compile("^(gcn|mlp) · tfidf"))
        expect(parents).to_have_count(2)
        expect(page.get_by_role("columnheader", name="test_accuracy_std").first).to_be_visible()
        page.screenshot(path="runs.png")

        search = page.get_by_test_id("search-box")
        search.fill(
            "params.model = 'gcn' and params.dataset = 'toy' "
            "and params.seed = '1' and params.ratio = '0.6'"
        )
        search.press("Enter")
        expect(parents).to_have_text(["gcn · tfidf · toy"])
        page.locator(".ag-row", has=parents).locator("button").first.click()
        page.screenshot(path="filtered.png")
        run = page.get_by_role("link", name=re.compile("^ratio"))
        expect(run).to_have_text(["ratio 0.6 · seed 1 · gcn · tfidf · toy"])

        run.click()
        page.get_by_role("tab", name="Model metrics").click()
        expect(page.get_by_text("(curve/train_loss)").first).to_be_visible()
        expect(page.locator(".scatterlayer .js-line").first).to_be_attached()
        page.screenshot(path="curves.png")
