"""Tables 4.1 and 4.2 of the thesis: six methods at four training ratios, on Cora and WikiCS."""

from tagray import Study

study = Study(
    name="thesis",
    models=["gcn", "gat", "sage", "engine", "llaga", "hybrid"],
    datasets=["cora", "wikics"],
    # The thesis's own LLaGA protocol. Its strict matching gets a row, and so does likelihood.
    grid={
        "llaga.template": "nd",
        "llaga.prompt": "thesis",
        "llaga.centre_text": True,
        "llaga.epochs": 1,
    },
    compare={"llaga.scoring": ["generation", "likelihood"]},
    seeds=[0, 1, 2, 3, 4],
    ratios=[0.1, 0.2, 0.3, 0.6],
)

if __name__ == "__main__":
    study.main()
