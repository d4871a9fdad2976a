"""Text-only classifiers: a language model, a pooled state and a linear head."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from tagray.errors import TagrayError
from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context
from tagray.stages.text import Tokens
from tagray.store.cache import Stage
from tagray.training.batch import Batch
from tagray.training.method import Outputs, Probability, Reads
from tagray.training.tensors import Inputs, Sizes
from tagray.training.text_method import FineTuneConfig, TextMethod, zeroed

BERT_BASE = "google-bert/bert-base-uncased"
DEBERTA_BASE = "microsoft/deberta-base"
Pooling = Literal["mean", "first", "last"]

_HEAD_INPUT_LENGTH = 16
"""Of the pooled state, so that one `head_lr` suits models of any width and scale."""


class ClassifierConfig(FineTuneConfig):
    encoder: str | None = None
    """The checkpoint. None is the study's `--lm`."""
    pooling: Pooling = "mean"
    head_lr: PositiveFloat = 1e-3
    label_smoothing: Probability = 0.3


class TextClassifier(TextMethod):
    """Subclasses say in `adapt` what learns beside the head."""

    Config = ClassifierConfig
    reads = Reads(lm="any")

    @classmethod
    def inputs(cls, config: Any, context: Context, texts: Stage | None = None) -> Inputs:
        """`texts` stands in for the nodes' own."""
        lm = context.lm
        if lm.causal and config.pooling == "first":
            raise TagrayError(
                f"{lm.label} is a causal model, whose first token sees no text. Name an encoder, "
                "or set pooling=mean."
            )
        room = lm.context_tokens - cls.added_tokens(config)
        if room < 4:
            raise TagrayError(f"{lm.label} reads {lm.context_tokens} tokens, which leaves no room.")
        tokens = Tokens(lm, texts or context.graph, min(context.text.max_tokens, room))
        return Inputs(Adjacency(context.graph), nodes={}, tables={"tokens": tokens}, lm=lm)

    @classmethod
    def added_tokens(cls, config: Any) -> int:
        """How many positions the method takes before the text."""
        return 0

    def __init__(self, config: Any, sizes: Sizes) -> None:
        from tagray.lm.frozen import own_copy

        super().__init__(config, sizes)
        model = own_copy(self.checkpoint)
        model.config.use_cache = False
        if getattr(model, "pooler", None) is not None:
            model.pooler = None  # Unused, and random in checkpoints that lack it.
        self.width: int = model.config.hidden_size
        self.language_model = self.adapt(model)
        self.head = zeroed(nn.Linear(self.width, sizes.num_classes))

    def adapt(self, model: Any) -> Any:
        raise NotImplementedError

    def lr_factor(self, parameter: str) -> float:
        return self.config.head_lr / self.config.lr if parameter.startswith("head") else 1

    def states(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[texts, tokens, width]"""
        output = self.language_model(input_ids=ids, attention_mask=mask.long())
        return output.last_hidden_state[:, -ids.size(1) :]

    def embed(self, batch: Batch) -> Tensor:
        ids, mask = batch.tokens()
        states, lengths = self.states(ids, mask).to(ids.device), mask.sum(1)
        if self.config.pooling == "mean":
            return (states.float() * mask[..., None]).sum(1) / lengths[:, None]
        position = (lengths - 1) * (self.config.pooling == "last")
        return states[torch.arange(len(ids), device=ids.device), position].float()

    def classify(self, embedding: Tensor) -> Tensor:
        return self.head(_HEAD_INPUT_LENGTH * F.normalize(embedding, dim=1)).float()

    def forward(self, batch: Batch) -> Tensor:
        return self.classify(self.embed(batch))

    def read_out(self, batch: Batch) -> Outputs:
        embedding = self.embed(batch)
        return {"logits": self.classify(embedding), "embedding": embedding}


class FineTuned(TextClassifier):
    """All weights learn. They are kept in float32, and multiplied in the model's precision."""

    grid = {"lr": [2e-5, 5e-5]}
    reads = Reads(lm="any", tunes_encoder=True)

    def adapt(self, model: Any) -> Any:
        return model.float().requires_grad_()


class BERT(FineTuned):
    class Config(ClassifierConfig):
        encoder: str = BERT_BASE
        pooling: Pooling = "first"


class SentenceBERT(FineTuned):
    class Config(ClassifierConfig):
        encoder: str = "sentence-transformers/all-mpnet-base-v2"


class DeBERTa(FineTuned):
    class Config(ClassifierConfig):
        lr: PositiveFloat = 2e-5
        encoder: str = DEBERTA_BASE
        pooling: Pooling = "first"
