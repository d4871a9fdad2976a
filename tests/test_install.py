"""tagray as users get it: installed outside the checkout, and from a clone of it."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SMALL, tagray, toy_graph, write_folder


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_init_writes_the_scripts_and_overwrites_nothing():
    tagray("init", "new")
    written = {path.relative_to("new") for path in Path("new").rglob("*.*")}
    assert {Path("cluster.yaml"), Path("sweeps/best_model.py")} <= written
    assert all(Path("new", path).read_bytes() == (ROOT / path).read_bytes() for path in written)
    Path("new/cluster.yaml").write_text("mine")
    assert "cluster.yaml exists" in tagray("init", "new", status=2).stderr
    assert Path("new/cluster.yaml").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_script(source, lm):
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        Path("clone", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("clone", name))
    pip = sys.executable, "-m", "pip"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "./clone")
        [requirement] = Path().glob("tagray-*.whl")
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
            run("git", *step, cwd="clone")
        requirement = f"git+{Path('clone').resolve().as_uri()}"
    # The dependencies are this environment's, through a path that leaves out its editable tagray.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(*pip, "--python", "env/bin/python", "install", "--no-deps", requirement)
    [packages] = Path("env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree("clone")
    assert (packages / "tagray/py.typed").exists()

    programs, project = (
        Path("env/bin").resolve(),
        write_folder(toy_graph(), Path("project/toy")).parent,
    )
    there = {"cwd": project, "env": os.environ | {"PYTHONPATH": ""}}
    assert str(packages) in run(programs / "python", "-c", "import tagray; print(tagray)", **there)
    run(programs / "tagray", "init", **there)
    sizes = [f"--set={key}={value}" for key, value in SMALL["sheaformer"].items()]
    script = "sweeps/sheaformer_grid.py", "--lm", lm, "--dataset=toy", "--seeds=0", "--ratios=0.6"
    assert "Report: " in run(programs / "python", *script, *sizes, **there)
