"""A grid as Tune's guide writes it: a trial per run, and its MLflow callback.

python benchmarks/stock_tune.py FOLDER EPOCHS SPACE_AS_JSON
"""

import json
import sys
from pathlib import Path
from typing import Any

# tagray starts Ray, only so that it contacts no outside host.
from tagray.sweep.cluster import connected  # isort: skip

import torch
from pyg_loop import gcn_run, read
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback


def trial(config: dict[str, Any], data: Any, epochs: int) -> None:
    torch.set_num_threads(1)
    tune.report({"val_accuracy": gcn_run(data, epochs, **config)})


if __name__ == "__main__":
    with connected():
        mirror = MLflowLoggerCallback(
            f"sqlite:///{Path('stock.db').resolve()}", experiment_name="s"
        )
        results = tune.Tuner(
            tune.with_parameters(trial, data=read(sys.argv[1]), epochs=int(sys.argv[2])),
            param_space={k: tune.grid_search(v) for k, v in json.loads(sys.argv[3]).items()},
            run_config=tune.RunConfig(
                storage_path=str(Path("stock").resolve()), callbacks=[mirror], verbose=0
            ),
        ).fit()
        assert not results.errors
        print(results.get_dataframe()["val_accuracy"].mean())
