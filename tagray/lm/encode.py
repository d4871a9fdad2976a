"""Texts to vectors, by one pass through a frozen model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from tagray.errors import TagrayError
from tagray.hashing import digest, hash_each
from tagray.lm.batching import map_batches, tokens_that_fit
from tagray.lm.checkpoint import Checkpoint

NO_TOKEN = -100
_FEWEST_TOKENS = 16
_CPU_TOKENS = 768
_GPU_TOKENS = 16_384
"""Enough to keep a GPU busy. Larger batches only add padding."""


@dataclass(frozen=True)
class Encode:
    """Reads each text, followed by `prompt`, and keeps these parts of the model's states.

    mean          [width]  the last layer's mean over the text's tokens
    meanN         [width]  the same after N layers, for each N in `inner_layers`
    prompted      [width]  the state of the prompt's last token, if there is a prompt
    token_states  [sampled_tokens, width]  the states at a sample of the text's positions
    next_tokens   [sampled_tokens]  the tokens that follow those positions, or NO_TOKEN

    A causal model's states of the text do not depend on the prompt, so one pass gives them all.
    """

    version: ClassVar[int] = 1

    lm: Checkpoint
    max_tokens: int
    prompt: str = ""
    sampled_tokens: int = 0
    inner_layers: tuple[int, ...] = ()

    def outputs(self) -> dict[str, str]:
        """Each output's cache key. Passes that agree on an output share it."""
        depends_on: dict[str, object] = {f"mean{n}": None for n in ("", *self.inner_layers)}
        if self.prompt:
            depends_on["prompted"] = self.prompt
        if self.sampled_tokens:
            depends_on["token_states"] = depends_on["next_tokens"] = self.sampled_tokens
        common = ["encode", self.version, self.lm, self.max_tokens]
        # A token takes at least a byte. A prompt that may shorten the texts affects every output.
        if self.prompt and self.max_tokens + len(self.prompt.encode()) >= self.lm.context_tokens:
            common.append(self.prompt)
        return {name: digest(*common, name, setting) for name, setting in depends_on.items()}

    def __call__(self, items: Sequence[tuple[str, ...]]) -> dict[str, np.ndarray]:
        from tagray.lm.frozen import load

        lm = load(self.lm)
        texts = [text for (text,) in items]
        [prompt] = lm.tokenize([self.prompt], self.lm.context_tokens)
        max_tokens = min(self.max_tokens, self.lm.context_tokens - len(prompt))
        if max_tokens < min(self.max_tokens, _FEWEST_TOKENS):
            raise TagrayError(
                f"{self.lm.label} reads {self.lm.context_tokens} tokens, and the prompt takes "
                f"{len(prompt)}. Use a model with a longer context, or shorter class names."
            )
        rows = [row or [lm.pad_id] for row in lm.tokenize(texts, max_tokens, special=True)]
        seeds = hash_each(texts)

        @torch.inference_mode()
        def encode(batch: list[int]) -> list[dict[str, torch.Tensor]]:
            ids, mask = lm.pad([rows[i] + prompt for i in batch], side="right")
            # Causal attention never sees padding on the right, and is faster without a mask.
            options = {"use_cache": False} if lm.causal else {"attention_mask": mask}
            output = lm.model.base_model(
                input_ids=ids, output_hidden_states=bool(self.inner_layers), **options
            )
            return [
                self._read(output, place, rows[i], len(prompt), int(seeds[i]))
                for place, i in enumerate(batch)
            ]

        budget = min(_GPU_TOKENS, tokens_that_fit(lm.model, lm.values_per_token(), _CPU_TOKENS))
        read = map_batches(encode, [len(row) + len(prompt) for row in rows], budget)
        arrays = {name: torch.stack([r[name] for r in read]).cpu().numpy() for name in read[0]}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise TagrayError(
                f"{self.lm.label} overflowed in {self.lm.precision}. Use a wider --precision."
            )
        return arrays

    def _read(
        self, output: Any, row: int, text: list[int], prompt_length: int, seed: int
    ) -> dict[str, torch.Tensor]:
        states = output.last_hidden_state[row]
        pooled = {f"mean{n}": output.hidden_states[n][row] for n in self.inner_layers}
        read = {
            name: layer[: len(text)].mean(dim=0, dtype=torch.float32)
            for name, layer in (pooled | {"mean": states}).items()
        }
        if self.prompt:
            read["prompted"] = states[len(text) + prompt_length - 1].to(torch.float32, copy=True)
        if self.sampled_tokens:
            # Seeded by the text, so that the sample does not depend on the shard or the graph.
            order = np.random.RandomState(seed % 2**32).permutation(len(text) - 1)
            positions = order[: self.sampled_tokens].tolist()
            spare = self.sampled_tokens - len(positions)
            read["token_states"] = states[positions + [0] * spare].half()
            read["next_tokens"] = torch.tensor(
                [text[p + 1] for p in positions] + [NO_TOKEN] * spare
            )
        return read
