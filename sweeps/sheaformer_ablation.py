"""SheaFormer at one grid point, and then with one of its parts changed at a time."""

from tagray import Study

study = Study(
    name="sheaformer_ablation",
    models=["sheaformer"],
    datasets=["cora"],
    grid={"sheaformer.lr": 1e-4, "sheaformer.batch_size": 32},
    ablate={
        "sheaformer.edge_text": False,
        "sheaformer.pretrain_epochs": 0,
        "sheaformer.prompt": [None, "question", "topic"],
        "sheaformer.maps": ["orthogonal", "general"],
        "sheaformer.stalk": [2, 3],
        "sheaformer.num_layers": [1, 3],
        "sheaformer.layer": "gnn",
        "sheaformer.early_exit": True,
    },
    seeds=[0, 1, 2, 3, 4],
    ratios=[0.6],
)

if __name__ == "__main__":
    study.main()
