"""The experts of transformers' mixtures run in half from fp32 weights, and on a GPU as one grouped matmul."""

import copy

import pytest
import torch
from kit import BF16, F16, error, grads

import ampfx

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.each_device


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_experts_run_in_half(dtype, device):
    sizes = {"vocab_size": 128, "hidden_size": 64, "moe_intermediate_size": 64, "head_dim": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    # With every expert chosen, no rounding can send a token to another one.
    config = transformers.Qwen3MoeConfig(**sizes, **counts, num_experts=4, num_experts_per_tok=4, use_cache=False)
    plain = transformers.Qwen3MoeForCausalLM(config)
    model, scaler = ampfx.transform(copy.deepcopy(plain), "O2", dtype=dtype)
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(2, 34).view(4, 8))
    plain(**batch).loss.backward()
    scaler.backward(model(**batch).loss)
    assert error(grads(model), grads(plain)) < 0.02

    plan = ampfx.explain(model, kwargs=batch)
    assert [row.dtype for row in plan.rows if "grouped_mm" in row.op] == ["bf16" if dtype is BF16 else "fp16"] * 2
    if device == "cuda":
        assert plan.rewrites.get("use_grouped_mm", 0) == (2 if dtype is BF16 else 0)
