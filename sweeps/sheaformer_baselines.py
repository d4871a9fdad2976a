"""Table 2 of the SheaFormer paper. Its rows marked * need --lm meta-llama/Llama-2-7b-hf."""

from tagray import Study

study = Study(
    name="sheaformer_baselines",
    models=[
        *("mlp", "gcn", "sage", "gat", "graphformers", "nodeformer"),
        *("bert", "sbert", "deberta"),
        *("giant", "glem", "tape", "simteg"),
        *("lora", "ia3", "prompt-tuning", "lst"),
        "sheaformer",
    ],
    datasets=["cora", "citeseer", "wikics", "ogbn-arxiv", "arxiv-2023", "ogbn-products"],
    tune=True,
    seeds=[0, 1, 2, 3, 4],
    ratios=["all"],
)

if __name__ == "__main__":
    study.main()
