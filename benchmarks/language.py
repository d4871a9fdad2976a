"""The frozen stages, on a model of LLaMA-2-7B's shape with random weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from generated import long_texts, random_model
from harness import ON_GPU, Agreement, Result, Setting, clocked

from tagray.devices import native_precision
from tagray.lm.batching import map_batches
from tagray.lm.checkpoint import Checkpoint, current_revision
from tagray.lm.encode import Encode
from tagray.lm.frozen import FrozenLM, load
from tagray.lm.generate import Generate
from tagray.models.sheaformer.model import RELATION_OPENING, RELATION_REQUEST
from tagray.store.shards import Item, ShardStore, shard_size


def encoding(setting: Setting) -> Iterator[Result]:
    lm, texts = _model(setting), long_texts(*(80, 20) if setting.toy else (2708, 187))
    ours_s, ours = _through_shards(setting, Encode(lm.checkpoint, 512), [(t,) for t in texts])
    stock = _stock(lm)

    @torch.inference_mode()
    def encode(rows: list[list[int]]) -> np.ndarray:
        ids, mask = lm.pad(rows, side="right")
        states = stock.base_model(input_ids=ids, attention_mask=mask, use_cache=False)[0]
        return ((states * mask[..., None]).float().sum(1) / mask.sum(1, True)).cpu().numpy()

    for name, target, size, sort in (("padded", 3, 32, False), ("sorted", 1.35, 64, True)):
        tokenize = partial(lm.tokenize, max_tokens=512, special=True)
        seconds, theirs = _baseline(setting, tokenize, encode, texts, size, sort)
        vectors = (torch.tensor(np.array(side[: len(theirs)])) for side in (ours, theirs))
        least = float(torch.cosine_similarity(*vectors).min())
        agreement = Agreement(least > 0.99, f"least cosine {least:.4f}")
        baseline = f"{name} batches of {size}"
        yield Result(f"{len(texts):,} texts", baseline, target, ours_s, seconds, agreement)


def relations(setting: Setting) -> Iterator[Result]:
    nodes, tokens, new_tokens = (20, 20, 5) if setting.toy else (260, 187, 50)
    lm, texts = _model(setting), long_texts(nodes, tokens)
    pairs = [(texts[u], texts[(u + step) % nodes]) for u in range(nodes) for step in (1, 7)]
    request = RELATION_REQUEST.format(node="paper", edge="cites")
    task = Generate(lm.checkpoint, request, RELATION_OPENING, 512, new_tokens)
    ours_s, ours = _through_shards(setting, task, pairs)
    stock = _stock(lm)

    def generate(rows: list[list[int]]) -> list[str]:
        ids, mask = lm.pad(rows, side="left")
        written = stock.generate(input_ids=ids, attention_mask=mask)[:, ids.size(1) :]
        return lm.tokenizer.batch_decode(written, skip_special_tokens=True)

    for name, target, size, sort in (("padded", 10, 16, False), ("sorted", 2, 128, True)):
        seconds, theirs = _baseline(setting, partial(task.prompts, lm), generate, pairs, size, sort)
        # A random model's choices are near ties, which 16 bits soon break differently.
        same = np.mean([a.split()[:1] == b.split()[:1] for a, b in zip(ours, theirs, strict=False)])
        agreement = Agreement(same > 0.8, f"{same:.0%} start alike")
        baseline = f"generate in {name} batches of {size}"
        yield Result(f"{len(pairs)} relations", baseline, target, ours_s, seconds, agreement)


def _model(setting: Setting) -> FrozenLM:
    sizes = {"width": 4096, "layers": 32, "intermediate_size": 11_008, "vocab_size": 32_000}
    folder = str(setting.folder.with_name("llama"))  # It serves both rows.
    if not Path(folder).exists():
        random_model(Path(folder), "llama", **{} if setting.toy else sizes)
    checkpoint = Checkpoint(folder, current_revision(folder), native_precision())
    Encode(checkpoint, 512)([("w1 w2",)])  # Loads it, and warms it up for both sides.
    return load(checkpoint)


def _stock(lm: FrozenLM) -> Any:
    """The model as transformers loads it. It shares the weights, to leave as much memory free."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        lm.checkpoint.folder, dtype=lm.model.dtype, device_map=lm.model.device
    )
    model.load_state_dict(lm.model.state_dict(), assign=True)
    model.generation_config = lm.model.generation_config
    return model


def _through_shards(setting: Setting, task: Any, items: Sequence[Item]) -> tuple[float, list[Any]]:
    store, [key] = ShardStore(setting.folder / "shards"), task.outputs().values()
    seconds, _ = clocked(lambda: [s() for s in store.missing(task, items, shard_size(ON_GPU))])
    found = {p: row for shard in store.read(key, items) for p, row in zip(*shard, strict=True)}
    return seconds, [found[place] for place in range(len(items))]


def _baseline(
    setting: Setting, tokenize: Any, function: Any, items: list[Any], size: int, sort: bool
) -> tuple[float, list[Any]]:
    """Seconds for all the items, and the results for the first of them."""
    some = items if sort else items[: size * ceil(setting.baseline_share * len(items) / size)]
    seconds, results = clocked(lambda: _in_batches(function, tokenize(some), size, sort))
    return seconds * len(items) / len(some), results


def _in_batches(function: Any, rows: list[list[int]], size: int, sort: bool) -> list[Any]:
    order, results = sorted(range(len(rows)), key=lambda i: sort and len(rows[i])), {}
    for batch in batched(order, size, strict=False):
        # It is cut in two only if it does not fit.
        found = map_batches(
            lambda part, b=batch: function([rows[b[i]] for i in part]), [1] * len(batch), size
        )
        results.update(zip(batch, found, strict=True))
    return [results[place] for place in range(len(rows))]
