import runpy

import pytest
from helpers import ROOT, toy_graph, train_here

from tagray.models import find_method
from tagray.sweep.plan import plan_study

# (rows of the table, grid points)
SIZES = {
    "best_model": (6, 7),
    "sheaformer_grid": (1, 9),
    "engine_grid": (2, 24),
    "llaga_grid": (4, 16),
    "hybrid_grid": (1, 12),
    "thesis": (7, 7),
    "hybrid_ablation": (9, 9),
    "sheaformer_ablation": (14, 14),
    "sheaformer_baselines": (18, 79),
}


def on_tiny_models(script, lm, encoder, **options):
    study = runpy.run_path(script)["study"]
    has_encoder = any("encoder" in find_method(m).Config.model_fields for m in study.models)
    grid = {"encoder": encoder} if has_encoder else {}
    return study.overridden(datasets=toy_graph(30), lms=lm, features=encoder, grid=grid, **options)


@pytest.mark.parametrize("script", sorted(ROOT.glob("sweeps/*.py")), ids=lambda path: path.stem)
def test_each_script_plans_its_table(script, lm, encoder):
    manifest = plan_study(on_tiny_models(script, lm, encoder, seeds=[0])).manifest
    rows = {(point.model, str(point.compared)) for point in manifest.points}
    assert (manifest.name, (len(rows), len(manifest.points))) == (script.stem, SIZES[script.stem])


def test_the_thesiss_study_runs_its_own_llaga_protocol(lm, encoder):
    study = on_tiny_models(ROOT / "sweeps/thesis.py", lm, encoder, seeds=[0], ratios=[0.6])
    results, store = train_here(study)
    assert results.complete
    strict, likelihood = store.records(results.runs.query("model == 'llaga'")["run_id"]).values()
    protocol = {"template": "nd", "prompt": "thesis", "centre_text": True, "scoring": "generation"}
    assert protocol.items() <= strict.spec.params.items()
    assert likelihood.spec.params == strict.spec.params | {"scoring": "likelihood"}
