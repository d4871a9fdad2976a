"""LLaGA's learning rates and projectors, with a row for each template and scoring."""

from tagray import Study

study = Study(
    name="llaga_grid",
    models=["llaga"],
    datasets=["scipy"],
    grid={"llaga.lr": [5e-4, 2e-3], "llaga.projector": ["linear", "mlp"]},
    compare={"llaga.template": ["ho", "nd"], "llaga.scoring": ["likelihood", "generation"]},
    seeds=[0, 1, 2, 3, 4],
    ratios=[0.1, 0.2, 0.3, 0.6],
)

if __name__ == "__main__":
    study.main()
