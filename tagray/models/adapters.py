"""A frozen language model, also in 4 or 8 bits, with a few new weights from peft."""

import re
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from tagray.errors import TagrayError
from tagray.models.fine_tuned import ClassifierConfig, TextClassifier
from tagray.training.method import Probability

# What the architectures call their projections. Some fuse the query, the key and the value.
_FUSED = r"in_proj|c_attn|query_key_value|qkv_proj|Wqkv"
_QUERY, _KEY, _VALUE = (rf"({name}|{name[0]})(_proj|_lin)?" for name in ("query", "key", "value"))
_AFTER_ACTIVATION = r"down_proj|mlp\.(c_proj|Wo)|\d+\.output\.dense|lin2|fc2|wo|dense_4h_to_h"


class LoRA(TextClassifier):
    """Low-rank updates of the query and value projections (Hu et al., 2022)."""

    class Config(ClassifierConfig):
        lr: PositiveFloat = 5e-4
        rank: PositiveInt = 8
        alpha: PositiveInt = 32
        dropout: Probability = 0.1

    grid = {"lr": [1e-4, 5e-4, 1e-3]}

    def adapt(self, model: Any) -> Any:
        import peft

        config = self.config
        settings = peft.LoraConfig(
            r=config.rank,
            lora_alpha=config.alpha,
            lora_dropout=config.dropout,
            target_modules=_modules(model, _QUERY, _VALUE, _FUSED),
        )
        return peft.get_peft_model(model, settings)


class IA3(TextClassifier):
    """Learned scales on the keys, the values and the feed-forward activation (Liu et al., 2022)."""

    class Config(ClassifierConfig):
        lr: PositiveFloat = 1e-2

    grid = {"lr": [3e-3, 1e-2]}

    def adapt(self, model: Any) -> Any:
        import peft

        feed_forward = _modules(model, _AFTER_ACTIVATION)
        settings = peft.IA3Config(
            target_modules=_modules(model, _KEY, _VALUE, _FUSED) + feed_forward,
            feedforward_modules=feed_forward,
        )
        return peft.get_peft_model(model, settings)

    def decays(self, parameter: str) -> bool:
        return parameter == "head.weight"  # Decay would pull a scale towards 0, not 1.


class PromptTuning(TextClassifier):
    """Learned vectors before the text, at the input layer only (Lester et al., 2021).

    They start as the embeddings of random tokens.
    """

    class Config(ClassifierConfig):
        lr: PositiveFloat = 1e-2
        prompt_tokens: PositiveInt = 20

    grid = {"lr": [3e-3, 1e-2, 3e-2]}

    @classmethod
    def added_tokens(cls, config: Config) -> int:
        return config.prompt_tokens

    def adapt(self, model: Any) -> Any:
        import peft

        settings = peft.PromptTuningConfig(
            task_type="FEATURE_EXTRACTION",
            num_virtual_tokens=self.config.prompt_tokens,
            prompt_tuning_init="SAMPLE_VOCAB",
        )
        return peft.get_peft_model(model, settings)


def _modules(model: Any, *endings: str) -> list[str]:
    pattern = re.compile(rf"(^|\.)({'|'.join(endings)})$")
    if names := [name for name, _ in model.named_modules() if pattern.search(name)]:
        return names
    raise TagrayError(
        f"tagray does not know where a {model.config.model_type} model takes this adapter. Use "
        "prompt-tuning or lst, which work on any."
    )
