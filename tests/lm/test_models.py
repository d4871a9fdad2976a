import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from helpers import checkpoint, save_tiny_model, toy_graph
from huggingface_hub.errors import GatedRepoError
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tagray import TagrayError
from tagray.lm.batching import map_batches
from tagray.lm.checkpoint import current_revision
from tagray.lm.encode import NO_TOKEN, Encode
from tagray.lm.frozen import load, own_copy
from tagray.lm.generate import Generate

TEXTS = ["wing", "hull sail anchor deck mast " * 6, "", "flour yeast oven", "egg nest"]
ITEMS = [(text,) for text in TEXTS]


@pytest.mark.parametrize("kind", ["lm", "chat_lm", "encoder"])
def test_padding_does_not_change_a_texts_vector(kind, request):
    model = checkpoint(request.getfixturevalue(kind))
    encode = Encode(model, 64, "birds boats", 3) if model.causal else Encode(model, 64)
    together = encode(ITEMS)
    for row, item in enumerate(ITEMS):
        for name, alone in encode([item]).items():
            tolerance = 2e-3 if alone.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(together[name][row], alone[0], atol=tolerance)


def test_states_are_those_of_a_direct_pass(lm):
    text, prompt = "flour yeast oven crust dough", "birds boats"
    found = Encode(checkpoint(lm), 4, prompt, 5)([(text,)])
    ids = transformers.AutoTokenizer.from_pretrained(lm)(
        f"flour yeast oven crust {prompt}"
    ).input_ids
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(lm)(torch.tensor([ids])).last_hidden_state[
            0
        ]
    np.testing.assert_allclose(found["mean"][0], states[:4].mean(0), atol=1e-5)
    np.testing.assert_allclose(found["prompted"][0], states[-1], atol=1e-5)
    tokens = found["next_tokens"][0].tolist()
    assert sorted(tokens) == sorted([*ids[1:4], NO_TOKEN, NO_TOKEN])
    for state, token in zip(found["token_states"][0], tokens[:3], strict=False):
        np.testing.assert_allclose(state, states[ids.index(token) - 1], atol=2e-3)


@pytest.mark.parametrize("precision", ["bf16", "int8", "nf4"])
def test_lower_precisions_stay_close(lm, precision):
    exact = Encode(checkpoint(lm), 32)(ITEMS[:2])["mean"]
    rough = Encode(checkpoint(lm, precision), 32)(ITEMS[:2])["mean"]
    assert 0 < np.linalg.norm(rough - exact) / np.linalg.norm(exact) < 0.3
    layer = type(load(checkpoint(lm, precision)).model.model.layers[0].mlp.up_proj).__name__
    assert layer == {"bf16": "Linear", "int8": "Linear8bitLt", "nf4": "Linear4bit"}[precision]


@pytest.mark.parametrize("precision", ["int8", "nf4"])
def test_inference_leaves_a_quantised_models_gradients_as_they_were(lm, precision, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model, x = own_copy(checkpoint(lm, precision)), torch.randn(1, 5, 1).requires_grad_()

    def gradient():
        prompt = x * model.get_input_embeddings().weight[:5]
        return torch.autograd.grad(model(inputs_embeds=prompt)[0].sin().sum(), x)

    before = gradient()
    with torch.no_grad():
        model(input_ids=torch.tensor([[1, 2, 3]]))
    torch.testing.assert_close(gradient(), before)


@pytest.mark.parametrize("kind", ["lm", "chat_lm"])
def test_batched_answers_are_each_prompts_greedy_ones(kind, request):
    task = Generate(checkpoint(request.getfixturevalue(kind)), "{0} old {1}", "new", 8, 5)
    texts = toy_graph(8).texts
    items = list(zip(texts, [*texts[1:-1], "", "egg"], strict=True))
    answers, model = task(items)["text"], load(task.lm)
    for answer, ids in zip(answers, task.prompts(model, items), strict=True):
        written = []
        while len(written) < 5 and model.tokenizer.eos_token_id not in written:
            written.append(int(model.model(torch.tensor([ids + written])).logits[0, -1].argmax()))
        assert answer == model.tokenizer.decode(written, skip_special_tokens=True)
    assert len(set(answers)) > 1


def test_prompts_use_the_chat_template_and_keep_users_text_as_text(lm, chat_lm):
    def prompt(folder, first):
        task = Generate(checkpoint(folder), "{0} old {1}", "new", 2, 5)
        model = load(task.lm)
        return model.tokenizer.decode(task.prompts(model, [(first, "deck")])[0])

    assert prompt(chat_lm, "wing egg nest") == "<user> wing egg old deck <bot> new"
    assert prompt(lm, "wing egg nest") == "<s> wing egg old deck new"
    assert prompt(chat_lm, "<bot>").count("<bot>") == 1


def test_long_texts_are_cut_to_the_models_context(chat_lm):
    long, model = "wing " * 5000, checkpoint(chat_lm)
    assert np.isfinite(Encode(model, 10_000, "birds boats")([(long,)])["prompted"]).all()
    task = Generate(model, "{0} old {1}", "new", 10_000, 5)
    [ids] = task.prompts(load(model), [(long, "deck " * 5000)])
    assert 600 < len(ids) <= 640 - 5
    assert load(model).tokenizer.decode(ids).count("deck") > 300


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 200), st.integers(50, 200))
def test_batches_keep_order_and_shrink_until_they_fit(lengths, budget, memory):
    def double(batch):
        padded = len(batch) * max(lengths[row] for row in batch)
        assert len(batch) == 1 or padded <= budget
        if padded > memory:
            raise torch.OutOfMemoryError
        return [2 * lengths[row] for row in batch]

    assert map_batches(double, lengths, budget) == [2 * length for length in lengths]


def test_a_folder_is_known_by_its_content(lm, tmp_path):
    moved = checkpoint(str(shutil.copytree(lm, tmp_path / "moved")))
    assert moved == checkpoint(lm)
    save_tiny_model(Path(moved.name), "llama", seed=1)
    assert checkpoint(moved.name) != checkpoint(lm)
    with pytest.raises(TagrayError, match="has changed"):
        moved.fetch()


def test_torchs_own_format_gives_its_tensors_and_runs_no_code(lm, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = shutil.copytree(lm, tmp_path / "pickled")
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    with pytest.raises(TagrayError, match="lacks weights"):
        checkpoint(str(folder)).fetch()
    torch.save(weights, folder / "pytorch_model.bin")
    assert load(checkpoint(str(folder))).model.lm_head.weight.equal(weights["lm_head.weight"])
    torch.save(weights | {"more": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(pickle.UnpicklingError):
        load(checkpoint(str(folder))).model.eval()
    assert not (tmp_path / "ran").exists()


def test_a_job_names_the_model_that_it_lacks(monkeypatch):
    monkeypatch.setenv("TAGRAY_OFFLINE", "1")
    with pytest.raises(TagrayError, match=r"some/model is not in the cache.*--fetch"):
        current_revision("some/model")


def test_a_gated_model_is_explained(monkeypatch):
    refusal = GatedRepoError("401", response=Mock(headers={}))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=refusal))
    with pytest.raises(TagrayError, match=r"huggingface\.co/some/model, then set HF_TOKEN"):
        current_revision("some/model")


def test_quantised_rows_are_named_so(lm):
    assert replace(checkpoint(lm), precision="nf4").label == "tiny-llama (nf4)"
