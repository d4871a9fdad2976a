"""SimTeG (Duan et al., 2023)."""

from pydantic import PositiveFloat, PositiveInt

from tagray.models.adapters import LoRA
from tagray.models.cascade import Cascade, CascadeConfig, language_model, on_embeddings
from tagray.stages.context import Context
from tagray.training.method import Reads
from tagray.training.tensors import Inputs


class SimTeG(Cascade):
    """LoRA on the task's labels, then a GNN on the frozen, mean-pooled embeddings."""

    class Config(CascadeConfig):
        encoder: str = "intfloat/e5-large"
        lm_lr: PositiveFloat = 5e-5
        rank: PositiveInt = 4

    reads = Reads(lm="any")

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        return on_embeddings(
            context, x=language_model(context, "LM", config, LoRA, rank=config.rank)
        )
