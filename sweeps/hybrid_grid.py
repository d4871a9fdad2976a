"""The hybrid's learning rates, widths and temperatures."""

from tagray import Study

study = Study(
    name="hybrid_grid",
    models=["hybrid"],
    datasets=["scipy"],
    grid={
        "hybrid.lr": [0.001, 0.003, 0.01],
        "hybrid.hidden": [64, 128],
        "hybrid.temperature": [0.1, 0.5],
    },
    seeds=[0, 1, 2, 3, 4],
    ratios=[0.1, 0.2, 0.3, 0.6],
)

if __name__ == "__main__":
    study.main()
