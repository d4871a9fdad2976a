import pytest
import torch
import transformers
from helpers import save_tiny_model
from torch.testing import assert_close

from tagray.lm.shortcuts import FusedNorm, fuse_norms


@pytest.mark.parametrize(
    ("kind", "fused"), [("llama", 5), ("qwen3", 9), ("gemma", 0), ("olmo2", 0), ("gpt2", 0)]
)
def test_fused_norms_change_no_state(kind, fused, tmp_path):
    config = transformers.AutoConfig.from_pretrained(save_tiny_model(tmp_path, kind))
    config.num_key_value_heads = 2
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.tensor([[5, 9, 7, 11]])
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.normal_()
    names, expected = list(model.state_dict()), model(ids).last_hidden_state
    fuse_norms(model)
    assert sum(isinstance(layer, FusedNorm) for layer in model.modules()) == fused
    assert list(model.state_dict()) == names
    assert_close(model(ids).last_hidden_state, expected)
