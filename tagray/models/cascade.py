"""What SimTeG, GIANT, GLEM and TAPE share: language models are trained, and then a GraphSAGE."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from tagray.models.fine_tuned import FineTuned, TextClassifier
from tagray.models.sage import SAGE
from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context, Dependence
from tagray.store.cache import Stage
from tagray.training.method import Reads
from tagray.training.tensors import Inputs
from tagray.training.trained import Applied, trained_model


class CascadeConfig(SAGE.Config):
    """Parameters without `lm_` are the GNN's, so a grid over them trains each LM once."""

    encoder: str
    lm_lr: PositiveFloat = 2e-5
    lm_epochs: PositiveInt = 4
    lm_batch_size: PositiveInt = 32
    gradient_checkpointing: bool = False


class Cascade(SAGE):
    reads = Reads(lm="any", tunes_encoder=True)

    @classmethod
    def inputs_depend_on(cls, config: Any) -> Dependence:
        return "split"


def language_model(
    context: Context,
    role: str,
    config: CascadeConfig,
    method: type[TextClassifier] = FineTuned,
    *,
    texts: Stage | None = None,
    start: Applied | None = None,
    targets: dict[str, Stage] | None = None,
    **settings: Any,
) -> Applied:
    """A classifier with the config's `lm_` settings, trained and then applied to every node."""
    shared: dict[str, Any] = {
        "lr": config.lm_lr,
        "epochs": config.lm_epochs,
        "batch_size": config.lm_batch_size,
        "stop_on": "macro-f1" if config.stop_on == "macro-f1" else "accuracy",
        "gradient_checkpointing": config.gradient_checkpointing,
    }
    own = method.Config(**shared | settings)
    inputs = method.inputs(own, context, texts)
    return trained_model(context, role, method, own, inputs, start and start.weights, targets)


def on_embeddings(context: Context, **models: Applied) -> Inputs:
    """The GNN's inputs: each model's embeddings, under its name."""
    nodes = {name: context.scaled(name, model, "embedding") for name, model in models.items()}
    return Inputs(Adjacency(context.graph), nodes)
