"""The hybrid, and then the hybrid without each of its parts in turn."""

from tagray import Study

study = Study(
    name="hybrid_ablation",
    models=["hybrid"],
    datasets=["cora"],
    ablate={
        "hybrid.attention": False,
        "hybrid.cosine": False,
        "hybrid.gate": False,
        "hybrid.position": False,
        "hybrid.label_offsets": False,
        "hybrid.node_head": False,
        "hybrid.label_head": False,
        "hybrid.fused_head": False,
    },
    seeds=[0, 1, 2, 3, 4],
    ratios=[0.1, 0.6],
)

if __name__ == "__main__":
    study.main()
