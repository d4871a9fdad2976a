"""Stand-ins for two parts of transformers' models that move more memory than they need to."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicLayer


class FusedNorm(nn.Module):
    """RMSNorm in one kernel, where transformers launches eight."""

    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


def fuse_norms(model: nn.Module) -> None:
    """Only those with LLaMA's very code, since others add 1 to the weight, or take a gate."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    def code(kind: Any) -> tuple[Any, ...]:
        body = kind.forward.__code__
        return body.co_code, body.co_names, body.co_consts

    norm: Any
    for name, norm in list(model.named_modules()):
        # On a model that is spread over cards, a hook moves the norm's input.
        is_plain = hasattr(norm, "variance_epsilon") and not hasattr(norm, "_hf_hook")
        if is_plain and code(type(norm)) == code(LlamaRMSNorm):
            model.set_submodule(name, FusedNorm(norm.weight, norm.variance_epsilon))


class ReservedLayer(DynamicLayer):
    """Keys and values, with room for so many tokens. transformers' own are copied at each one."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self.room = room

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.reserved = [
                x.new_empty(*x.shape[:2], self.room, x.size(3)) for x in (keys, values)
            ]
        start = self.get_seq_length()
        end = start + keys.size(2)
        for reserved, new in zip(self.reserved, (keys, values), strict=True):
            reserved[:, :, start:end] = new
        self.keys, self.values = (reserved[:, :, :end] for reserved in self.reserved)
        return self.keys, self.values
