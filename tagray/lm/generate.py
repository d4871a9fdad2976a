"""Texts to texts, by greedy decoding with a base or a chat model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, ClassVar

import torch

from tagray.errors import TagrayError
from tagray.hashing import digest
from tagray.lm.batching import map_batches, tokens_that_fit
from tagray.lm.checkpoint import Checkpoint
from tagray.lm.continuation import Opening, with_cache

if TYPE_CHECKING:
    from tagray.lm.frozen import FrozenLM

_CPU_TOKENS = 12_288


@dataclass(frozen=True)
class Generate:
    """Answers `request`, whose slots {0}, {1}, ... take the first `slot_tokens` of an item's texts.

    The answer continues `opening`, which keeps base models and small chat models on the subject.
    """

    version: ClassVar[int] = 1

    lm: Checkpoint
    request: str
    opening: str
    slot_tokens: int
    new_tokens: int

    def outputs(self) -> dict[str, str]:
        return {"text": digest(self.version, self)}

    def __call__(self, items: Sequence[tuple[str, ...]]) -> dict[str, list[str]]:
        from transformers import GenerationConfig

        from tagray.lm.frozen import load

        lm = load(self.lm)
        prompts = self.prompts(lm, items)
        # A fresh config, since a checkpoint's own may ask for sampling or a repetition penalty.
        lm.model.generation_config = GenerationConfig(
            max_new_tokens=self.new_tokens,
            do_sample=False,
            eos_token_id=lm.model.generation_config.eos_token_id,
            pad_token_id=lm.pad_id,
        )

        # The chat template and the start of the request are read once. The padding follows them.
        shared = _common_start(prompts) if lm.can_pad_within else []
        common = torch.tensor(shared, dtype=torch.int64, device=lm.model.device)
        opening = Opening(lm.model, common) if shared else None

        @torch.inference_mode()
        def generate(batch: list[int]) -> list[str]:
            ids, mask = lm.pad([prompts[i][len(common) :] for i in batch], side="left")
            ids = torch.cat([common.expand(len(batch), -1), ids], 1)
            mask = torch.nn.functional.pad(mask, (len(common), 0), value=1)
            room = ids.size(1) + self.new_tokens
            cached = with_cache(lm.model, opening.cache(len(batch), room)) if opening else {}
            written = lm.model.generate(input_ids=ids, attention_mask=mask, **cached)[
                :, ids.size(1) :
            ]
            return lm.tokenizer.batch_decode(written, skip_special_tokens=True)

        lengths = [len(prompt) + self.new_tokens for prompt in prompts]
        answers = map_batches(
            generate,
            lengths,
            tokens_that_fit(lm.model, lm.values_per_token(cached=True), _CPU_TOKENS),
        )
        return {"text": [" ".join(answer.split()) for answer in answers]}

    def prompts(self, lm: FrozenLM, items: Sequence[tuple[str, ...]]) -> list[list[int]]:
        """Token ids. The texts are cut further where they would overflow the model's context."""
        before, after = lm.frame(self.opening)
        slots = len(items[0])
        [wording] = lm.tokenize([self.request], self.lm.context_tokens)
        room = self.lm.context_tokens - self.new_tokens - len(before) - len(after)
        slot_tokens = min(self.slot_tokens, (room - len(wording)) // slots)
        if slot_tokens < 1:
            raise TagrayError(
                f"{self.lm.label} reads {self.lm.context_tokens} tokens, which leaves no room "
                f"for the texts beside the request and {self.new_tokens} new tokens."
            )
        cut = [
            lm.tokenizer.batch_decode(lm.tokenize(texts, slot_tokens))
            for texts in zip(*items, strict=True)
        ]
        requests = [self.request.format(*texts) for texts in zip(*cut, strict=True)]
        return [before + request + after for request in lm.tokenize(requests, room)]


def _common_start(prompts: list[list[int]]) -> list[int]:
    """It leaves each prompt a token of its own."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
