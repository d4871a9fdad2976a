"""Training through a language model. A fit takes hours on a CPU, so both sides do one slice."""

from collections.abc import Iterator
from importlib import import_module
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from harness import CACHE, ON_GPU, Agreement, Result, Setting, clocked, prepared
from torch import Tensor

from tagray.devices import native_precision
from tagray.lm.checkpoint import DEFAULT_LM, SENTENCE_ENCODER
from tagray.lm.frozen import load
from tagray.training.evaluation import for_each_node
from tagray.training.fine_tuning import learning_rate
from tagray.training.loop import new_model
from tagray.training.trial import Trainer


def classifier(setting: Setting) -> Iterator[Result]:
    """One epoch and its validation, in batches of 32."""
    encoder = setting.model(SENTENCE_ENCODER, "bert")
    grid = {"encoder": encoder, "lr": 1e-4, "head_lr": 5e-3}
    [trial] = prepared(setting, 1, grid, models="sbert", datasets=setting.cora(), seeds=[0])
    trainer, [run], labels = Trainer(trial, CACHE), trial.runs, trial.graph.labels
    train, val = trainer.split(run).train[: None if ON_GPU else 320], trainer.split(run).val[:200]

    def with_tagray() -> np.ndarray:
        executor = trainer.executor([trainer.schedule(run, train)])
        executor.train_epoch(0)
        return executor.evaluator(val[None])()[0].cpu().numpy()

    config, lm = trial.config, load(trial.inputs.lm)
    rows = lm.tokenize([trial.graph.texts[v] for v in [*train, *val]], 512, special=True)

    def with_trainer() -> np.ndarray:
        data = [
            {"input_ids": row, "labels": labels[v]}
            for row, v in zip(rows, [*train, *val], strict=True)
        ]
        model = _Pooled(new_model(trial.method, config, trainer.tensors, 0))
        groups = [{"params": model.method.language_model.parameters()}]
        groups += [{"params": model.method.head.parameters(), "lr": config.head_lr}]
        arguments = transformers.TrainingArguments(
            setting.folder / "trainer",
            num_train_epochs=1,
            per_device_train_batch_size=config.batch_size,
            save_strategy="no",
            disable_tqdm=True,
            bf16=native_precision() == "bf16",
            fp16=native_precision() == "fp16",
            dataloader_pin_memory=ON_GPU,
        )
        stock = transformers.Trainer(
            model,
            arguments,
            transformers.DataCollatorWithPadding(lm.tokenizer),
            data[: len(train)],
            optimizers=(torch.optim.AdamW(groups, config.lr, fused=True), None),
        )
        stock.remove_callback(transformers.PrinterCallback)
        stock.train()
        return stock.predict(data[len(train) :]).predictions

    # Imports are timed on neither side.
    trainer.executor([trainer.schedule(run, train)])
    import_module("transformers.trainer")
    (ours_s, ours), (theirs_s, theirs) = clocked(with_tagray), clocked(with_trainer)
    accuracies = (float(np.mean(logits.argmax(1) == labels[val])) for logits in (ours, theirs))
    agreement = Agreement.of_accuracy(*accuracies, toy=setting.toy or not ON_GPU)
    work = f"{len(train)} texts trained and {len(val)} validated"
    yield Result(work, "transformers' Trainer", 2, ours_s, theirs_s, agreement)


class _Pooled(torch.nn.Module):
    """The same weights and head, in the form that Trainer takes."""

    def __init__(self, method: Any) -> None:
        super().__init__()
        self.method = method

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Any:
        states = self.method.states(input_ids, attention_mask) * attention_mask[..., None]
        logits = self.method.classify(states.sum(1) / attention_mask.sum(1, keepdim=True))
        smoothing = self.method.config.label_smoothing
        return {
            "loss": F.cross_entropy(logits, labels, label_smoothing=smoothing),
            "logits": logits,
        }


def llaga(setting: Setting) -> Iterator[Result]:
    """The baseline reads whole prompts, takes logits everywhere, and generates with no cache."""
    fields = {"lms": setting.model(DEFAULT_LM), "features": setting.model(SENTENCE_ENCODER, "bert")}
    grid = {"scoring": "generation"}
    [trial] = prepared(
        setting, 1, grid, models="llaga", datasets=setting.cora(), seeds=[0], **fields
    )
    trainer, [run] = Trainer(trial, CACHE), trial.runs
    graph, config, split = trainer.tensors, trial.method.Config(**run.params), trainer.split(run)
    schedule = trainer.schedule(run, split.train[: None if ON_GPU else 96])
    nodes, prompt = split.val[: None if ON_GPU else 64], graph.tables["prompt"]
    model = new_model(trial.method, config, graph, 0)
    lm, embed = model.language_model, model.language_model.get_input_embeddings()

    def whole_prompts(outputs: Tensor) -> Tensor:
        opening = embed(prompt["before"].expand(len(outputs), -1))
        return torch.cat([opening, model.question(model.batch(graph, outputs))[0]], 1)

    def train_plainly() -> float:
        optimizer, losses = torch.optim.AdamW(model.projector.parameters(), weight_decay=0), []
        for step, (outputs, labels, _) in enumerate(zip(*schedule.epoch(0), strict=True)):
            outputs, labels = (part[outputs >= 0].to(graph.device) for part in (outputs, labels))
            answers = prompt["answers"][labels]
            inputs = torch.cat([whole_prompts(outputs), embed(answers[:, :-1].clamp(min=0))], 1)
            logits = lm(inputs_embeds=inputs, use_cache=False).logits[:, -answers.size(1) :]
            each = F.cross_entropy(logits.float().mT, answers, ignore_index=-1, reduction="none")
            losses.append(loss := (each.sum(1) / (answers >= 0).sum(1)).mean())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.projector.parameters(), config.max_grad_norm)
            optimizer.param_groups[0]["lr"] = learning_rate(config, step, schedule.steps)
            optimizer.step()
        return torch.stack(losses).mean().item()

    @torch.no_grad()
    def generate_plainly() -> list[str]:
        answers, ends = [], prompt["ends"].tolist()
        for outputs in torch.tensor(nodes, device=graph.device).split(config.batch_size):
            inputs, written = whole_prompts(outputs), prompt["ends"].new_empty(len(outputs), 0)
            while written.size(1) < prompt["answers"].size(1):
                read = torch.cat([inputs, embed(written)], 1)
                logits = lm(inputs_embeds=read, use_cache=False, logits_to_keep=1).logits
                written = torch.cat([written, logits.argmax(-1)], 1)
                if torch.isin(written, prompt["ends"]).any(1).all():
                    break
            answers += [list(takewhile(lambda t: t not in ends, row)) for row in written.tolist()]
        return [text.strip() for text in model.tokenizer.batch_decode(answers)]

    ours_s, ours = clocked(lambda: trainer.executor([schedule]).train_epoch(0).item())
    theirs_s, theirs = clocked(train_plainly)
    agreement = Agreement(abs(ours / theirs - 1) < 0.05, f"loss {ours:.3f} and {theirs:.3f}")
    work = f"training on {len(schedule.nodes)} nodes"
    yield Result(work, "full logits", 1.5, ours_s, theirs_s, agreement)

    ours_s, found = clocked(for_each_node, model, graph, model.read_out, nodes)
    theirs_s, answers = clocked(generate_plainly)
    same = np.mean(found["answer"] == np.array(answers, dtype=object))
    agreement = Agreement(same > 0.9, f"{same:.0%} of answers are equal")
    work = f"predicting {len(nodes)} nodes"
    yield Result(work, "generation with no cache", 10, ours_s, theirs_s, agreement)
