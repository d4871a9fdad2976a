"""Reading a batch of sequences piece by piece, with nothing read twice."""

from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Continuation:
    """Sequences that a frozen causal LM has read so far, as its key-value cache.

    All start with the same `Opening`, which is read only once.
    """

    def __init__(self, model: Any, opening: Opening, rows: int) -> None:
        self.model, self.cache = model, opening.cache(rows)
        self.mask = torch.ones(rows, opening.length, dtype=torch.bool, device=model.device)

    def read(self, embeddings: Tensor, mask: Tensor | None = None, keep: bool = True) -> Tensor:
        """The last layer's states of [rows, tokens, width]. Unless `keep`, it then forgets them."""
        mask = self.mask.new_ones(embeddings.shape[:2]) if mask is None else mask
        whole, before = torch.cat([self.mask, mask], 1), self.mask.size(1)
        states = self.model.base_model(
            inputs_embeds=embeddings,
            attention_mask=whole,
            position_ids=positions(whole)[:, before:],
            **with_cache(self.model, self.cache),
        ).last_hidden_state
        if keep:
            self.mask = whole
        else:
            self.cache.crop(-mask.size(1))
        return states


class Opening:
    """Tokens that many sequences start with."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        from transformers import DynamicCache

        # Without a config, the cache keeps every position, also for sliding-window layers.
        cache = DynamicCache()
        with torch.no_grad():
            model.base_model(input_ids=ids[None], **with_cache(model, cache))
        self.layers, self.length = [(layer.keys, layer.values) for layer in cache.layers], len(ids)

    def cache(self, rows: int, room: int | None = None) -> Any:
        """With `room` for so many tokens a row, it grows in place, and takes no gradient."""
        from transformers import Cache, DynamicCache

        from tagray.lm.shortcuts import ReservedLayer

        cache = Cache([ReservedLayer(room) for _ in self.layers]) if room else DynamicCache()
        for layer, pair in enumerate(self.layers):
            cache.update(*(part.expand(rows, -1, -1, -1) for part in pair), layer)
        return cache


def with_cache(model: Any, cache: Any) -> dict[str, Any]:
    # The argument was renamed within the versions of transformers that tagray accepts.
    renamed = "cache" in signature(model.base_model.forward).parameters
    return {"cache" if renamed else "past_key_values": cache, "use_cache": True}


def positions(mask: Tensor) -> Tensor:
    """Padding may stand anywhere in a row, and takes no position."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def log_likelihoods(model: Any, states: Tensor, tokens: Tensor) -> Tensor:
    """log p of each of tokens [n, k], from the state before it in states [n, width]."""
    logits = model.get_output_embeddings()(states.to(model.dtype)).float()
    return F.log_softmax(logits, -1).gather(1, tokens.to(logits.device)).to(tokens.device)
