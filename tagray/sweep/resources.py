"""How much of the machines a stage worker or a trial gets."""

import functools
from math import ceil
from typing import Any

import ray
import torch

from tagray.devices import SHARE_FOR_WEIGHTS
from tagray.store.cache import StageCache
from tagray.sweep.cluster import Machines, check_gpu
from tagray.training.trial import Trial

_GIB = 1 << 30
_CORES_PER_MODEL = 8
_FITS_ANY_CARD = 8 * _GIB


def cards_for(model_bytes: int, machines: Machines) -> int:
    """Over how many of a node's GPUs a model is spread."""
    if model_bytes < _FITS_ANY_CARD or machines.node_gpus == 1:
        return 1
    return min(machines.node_gpus, ceil(model_bytes / (SHARE_FOR_WEIGHTS * card_bytes())))


@functools.cache
def card_bytes() -> int:
    """Asked of a worker, since Ray does not count a GPU's memory."""

    def own() -> int:
        check_gpu()
        return torch.cuda.mem_get_info()[1]

    return ray.get(ray.remote(num_gpus=1, num_cpus=0)(own).remote())


def stage_workers(machines: Machines, model_bytes: int) -> tuple[int, dict[str, Any]]:
    """How many workers hold a copy of the language model, and the Ray options of each."""
    if machines.gpus:
        cards = cards_for(model_bytes, machines)
        cpus = min(1, machines.cpus // machines.gpus)
        return machines.gpus // cards, {"num_gpus": cards, "num_cpus": cpus}
    # A model's matrix products scale well over a few cores, and each copy costs memory.
    fitting = machines.node_memory // (2 * model_bytes + _GIB)
    cpus = machines.node_cpus // max(1, min(machines.node_cpus // _CORES_PER_MODEL, fitting))
    return machines.cpus // cpus, {"num_cpus": cpus}


def trial_resources(
    trial: Trial, machines: Machines, cache: StageCache, planned_runs: int
) -> dict[str, float]:
    """A graph model uses one core best, and only part of a GPU unless its inputs are large.

    Cores go by the runs planned, not by those left, since the number of threads affects rounding.
    """
    input_bytes = sum(cache[s].size_bytes() for s in trial.inputs.stages if cache.has(s))
    # Beside a model's weights go their gradients, Adam's moments and the activations.
    model_bytes = 2 * trial.inputs.lm.weight_bytes() + _GIB if trial.inputs.lm else 0
    memory = min(_GIB // 2 + input_bytes + model_bytes, machines.node_memory)
    if machines.gpus:
        if trial.config.batch_size:  # A stack's mini-batches need word features to be dense.
            nodes = (cache[stage] for stage in trial.inputs.nodes.values())
            input_bytes += sum(
                4 * trial.graph.num_nodes * int(x["width"][0]) for x in nodes if "width" in x
            )
        share = trial.method.gpu_share if input_bytes < _GIB else 1
        if trial.inputs.lm:
            share *= cards_for(trial.inputs.lm.weight_bytes(), machines)
        return {"CPU": 1, "GPU": share, "memory": memory}
    cpus = min(max(1, machines.cpus // planned_runs), machines.node_cpus)
    return {"CPU": cpus, "memory": memory}
