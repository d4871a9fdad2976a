"""SheaFormer's grid of learning rates and batch sizes, at the thesis's four training ratios."""

from tagray import Study

study = Study(
    name="sheaformer_grid",
    models=["sheaformer"],
    datasets=["scipy"],
    grid={"sheaformer.lr": [1e-5, 5e-5, 1e-4], "sheaformer.batch_size": [16, 32, 64]},
    seeds=[0, 1, 2, 3, 4],
    ratios=[0.1, 0.2, 0.3, 0.6],
)

if __name__ == "__main__":
    study.main()
