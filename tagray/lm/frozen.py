"""Loading a frozen language model and its tokenizer."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cached_property
from inspect import signature
from typing import Any
from unittest.mock import patch

import huggingface_hub
import torch
import transformers

from tagray.devices import SHARE_FOR_WEIGHTS, compute_dtype, default_device
from tagray.errors import TagrayError
from tagray.lm.checkpoint import Checkpoint
from tagray.lm.shortcuts import fuse_norms

_MAX_CHARS_PER_TOKEN = 32
_SMALL_BYTES = 1 << 24
_PLACEHOLDER = "\ue000"


class FrozenLM:
    """A checkpoint's tokenizer and model. The weights load on first use and never learn."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self.checkpoint = checkpoint
        self.causal = checkpoint.causal
        self.config = transformers.AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False, truncation_side="right"
        )

    @property
    def pad_id(self) -> int:
        """Also stands in for a text of no tokens. Base models often have no padding token."""
        ids = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return next(token for token in ids if token is not None)

    @property
    def layer_kinds(self) -> set[str]:
        """Of full attention, attention in a window and a recurrent state, those that it has."""
        kinds = {"DynamicLayer": "full", "DynamicSlidingWindowLayer": "window"}
        layers = transformers.DynamicCache(config=self.config).layers
        return {kinds.get(type(layer).__name__, "recurrent") for layer in layers}

    @property
    def can_pad_within(self) -> bool:
        """Whether masked tokens in the middle of a sequence change nothing."""
        takes_positions = "position_ids" in signature(self.model.base_model.forward).parameters
        return takes_positions and self.layer_kinds == {"full"}

    def values_per_token(self, cached: bool = False) -> int:
        """About how many inference holds: one layer's work, and each layer's states or cache."""
        config = self.config.get_text_config()
        kept = 1.0
        if cached:
            heads = getattr(config, "num_attention_heads", 1)
            kept = 2 * (getattr(config, "num_key_value_heads", None) or heads) / heads
        return int(config.hidden_size * (16 + kept * self.checkpoint.depth))

    @cached_property
    def model(self) -> Any:
        device = default_device()
        precision = self.checkpoint.precision
        dtype = compute_dtype(precision)
        auto = transformers.AutoModelForCausalLM if self.causal else transformers.AutoModel
        # Importing bitsandbytes would otherwise fetch a kernel from the hub.
        # Loading must also leave the seed's stream alone, since a model may be loaded already.
        with (
            patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
            torch.random.fork_rng(devices=[]),
        ):
            model = auto.from_pretrained(
                self.checkpoint.folder,
                dtype=dtype,
                device_map=self._device_map(device),
                quantization_config=_quantization(precision, dtype),
                weights_only=True,
                trust_remote_code=False,
            )
        if device.type == "cuda" and {"cpu", "disk"} & {
            *getattr(model, "hf_device_map", {}).values()
        }:
            raise TagrayError(
                f"{self.checkpoint.label} does not fit on the worker's GPUs in {precision}. "
                "Use a smaller --precision, such as nf4."
            )
        if self.config.is_encoder_decoder:
            model = model.get_encoder()
        # On some CPUs, inference would repack nf4 weights into a form that drops all gradients.
        for layer in model.modules():
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        if device.type == "cuda":
            fuse_norms(model)
        return model.eval().requires_grad_(False)

    def _device_map(self, device: torch.device) -> Any:
        """`auto` would also spread a model that fits on one card, which only slows it."""
        if device.type == "cpu":
            return "cpu"
        fits = self.checkpoint.weight_bytes() < SHARE_FOR_WEIGHTS * torch.cuda.mem_get_info()[1]
        return {"": 0} if fits else "auto"

    def tokenize(
        self, texts: Sequence[str], max_tokens: int, special: bool = False
    ) -> list[list[int]]:
        """The first `max_tokens` of each text. What looks like a control token stays text."""
        return self.tokenizer(
            [text[: max_tokens * _MAX_CHARS_PER_TOKEN] for text in texts],
            add_special_tokens=special,
            split_special_tokens=True,
            truncation=True,
            max_length=max_tokens,
        )["input_ids"]

    def end_ids(self) -> list[int]:
        """The tokens that end an answer. The first is the one to train on."""
        stated = self.config.eos_token_id
        if (self.checkpoint.folder / "generation_config.json").exists():
            stated = transformers.GenerationConfig.from_pretrained(
                self.checkpoint.folder
            ).eos_token_id
        ids = [self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        return [token for token in dict.fromkeys(ids) if token is not None] or [self.pad_id]

    def frame(self, opening: str = "") -> tuple[list[int], list[int]]:
        """The tokens around a request: the model's chat template, where it has one."""
        if self.tokenizer.chat_template:
            text = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": _PLACEHOLDER}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
                strftime_now=date(2025, 1, 1).strftime,  # Some templates state the date.
            )
        else:
            text = f"{self.tokenizer.bos_token or ''}{_PLACEHOLDER}\n"
        parts = (text + opening).split(_PLACEHOLDER)
        before, after = self.tokenizer(parts, add_special_tokens=False)["input_ids"]
        return before, after

    def pad(self, rows: list[list[int]], side: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Token ids and their attention mask, both [rows, longest]."""

        def padded(sequences: list[torch.Tensor], value: int) -> torch.Tensor:
            return torch.nn.utils.rnn.pad_sequence(sequences, True, value, side).to(
                self.model.device
            )

        ids = [torch.tensor(row) for row in rows]
        return padded(ids, self.pad_id), padded([torch.ones_like(row) for row in ids], 0)


def _quantization(precision: str, dtype: torch.dtype) -> Any:
    if precision == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    if precision == "nf4":
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    return None


_loaded: dict[Checkpoint, FrozenLM] = {}


def load(checkpoint: Checkpoint) -> FrozenLM:
    """This process's model. Asking for another frees it first, since two may not fit."""
    if checkpoint not in _loaded:
        _make_room(checkpoint)
        _loaded[checkpoint] = FrozenLM(checkpoint)
    _loaded[checkpoint].checkpoint = checkpoint  # Its folder may have moved.
    return _loaded[checkpoint]


def own_copy(checkpoint: Checkpoint) -> Any:
    """The model without its head, frozen, for a caller that will change it."""
    _make_room(checkpoint)
    return FrozenLM(checkpoint).model.base_model


@contextmanager
def recomputing(model: Any) -> Iterator[None]:
    """Gradient checkpointing, without the dropout that `model.train()` would bring."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    layers = [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        model.eval().gradient_checkpointing_disable()


def _make_room(checkpoint: Checkpoint) -> None:
    _loaded.clear()
    if checkpoint.weight_bytes() > _SMALL_BYTES:
        gc.collect()  # A model refers to itself, and stays in memory until this.
