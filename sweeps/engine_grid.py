"""ENGINE's learning rates, samplers and depths, with and without its early exit."""

from tagray import Study

study = Study(
    name="engine_grid",
    models=["engine"],
    datasets=["scipy"],
    grid={
        "engine.lr": [5e-5, 3e-4, 1e-3],
        "engine.sampler": ["ego", "walk"],
        "engine.num_layers": [1, 2],
    },
    compare={"engine.early_exit": [False, True]},
    seeds=[0, 1, 2, 3, 4],
    ratios=[0.1, 0.2, 0.3, 0.6],
)

if __name__ == "__main__":
    study.main()
