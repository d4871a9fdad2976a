import pytest
import torch
import transformers
from helpers import opened, schedule, small_study
from torch.testing import assert_close

from tagray.training import text_method
from tagray.training.fine_tuning import learning_rate
from tagray.training.loop import new_executor, new_model
from tagray.training.text_method import FineTuneConfig


def executor_of(lm, **settings):
    trial, graph = opened(
        small_study("lora", lm, settings={"dropout": 0} | settings), torch.float32
    )
    return new_executor(trial.method, trial.config, graph, [schedule(trial, 0)], False)


def test_micro_batches_equal_an_ordinary_loop_over_whole_batches(lm, monkeypatch):
    monkeypatch.setitem(text_method._TOKEN_BUDGET, "cpu", 40)
    executor = executor_of(lm, head_lr=0.01, weight_decay=0, warmup=0, epochs=2)
    model = new_model(type(executor.model), executor.model.config, executor.graph, 0)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    decay = transformers.get_linear_schedule_with_warmup(optimizer, 0, 4)
    for epoch in range(2):
        executor.train_epoch(epoch)
        for outputs, labels, _ in zip(*executor.schedules[0].epoch(epoch), strict=True):
            optimizer.zero_grad()
            logits = model(model.batch(executor.graph, outputs[outputs >= 0]))
            torch.nn.CrossEntropyLoss(label_smoothing=0.3)(logits, labels[outputs >= 0]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            decay.step()
    assert_close(executor.model.learned(), model.learned(), atol=2e-4, rtol=0)


def test_out_of_memory_shrinks_the_micro_batches_and_changes_nothing_else(lm):
    whole, short = executor_of(lm), executor_of(lm)
    backward = short._backward

    def failing(outputs, *rest):
        loss = backward(outputs, *rest)
        if len(outputs) > 1 or not short.recomputes:
            raise torch.OutOfMemoryError
        return loss

    short._backward = failing
    assert_close(short.train_epoch(0), whole.train_epoch(0))
    assert short.model.language_model.is_gradient_checkpointing
    assert_close(short.weights, whole.weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("decay", "middle"), [("linear", 0.5), ("cosine", 0.5), ("none", 1)])
def test_the_learning_rate_warms_up_and_decays(decay, middle):
    config = FineTuneConfig(lr=1, warmup=0.2, lr_decay=decay)
    rates = [learning_rate(config, step, 100) for step in range(110)]
    assert rates[:21] == sorted(rates[:21])
    assert rates[20:] == sorted(rates[20:], reverse=True)
    assert (rates[20], rates[60]) == pytest.approx((1, middle))
    assert min(rates) > 0
