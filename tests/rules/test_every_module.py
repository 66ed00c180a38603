"""torch's own samples of every `nn` module, in training and evaluation. Each must run, and stay near fp32."""

import copy

import pytest
import torch
from kit import BF16, F16, F32, error, flat, grads
from torch.utils._pytree import tree_leaves

import ampfx

pytest.importorskip("expecttest")
pytest.importorskip("numpy")
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.filterwarnings("ignore")


def run(model, sample, backward):
    torch.manual_seed(0)
    args, kwargs = copy.deepcopy((sample.args, sample.kwargs))
    with torch.set_grad_enabled(model.training):
        outputs = [
            out
            for out in tree_leaves(model(*args, **kwargs))
            if isinstance(out, torch.Tensor) and out.is_floating_point()
        ]
    if any(out.requires_grad for out in outputs):
        backward(sum(out.mean() for out in outputs))
    assert {out.dtype for out in outputs} == {F32}
    return flat(outputs)


def failures(level, half, count, capture):
    found, tried = {}, 0
    for info in module_db:
        for training in (True, False):
            torch.manual_seed(0)
            samples = info.module_inputs_func(info, device="cpu", dtype=F32, requires_grad=False, training=training)
            for sample in samples[:: -max(1, len(samples) // count)][:count]:
                if sample.forward_input is None or info.is_lazy:
                    continue
                plain = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(
                    training
                )
                model, scaler = ampfx.transform(
                    copy.deepcopy(plain), level, dtype=half, capture=capture, scaler=ampfx.Scaler(init_scale=2)
                )
                try:
                    want = run(plain, sample.forward_input, torch.Tensor.backward)
                except RuntimeError:  # A few samples mix in float64.
                    continue
                tried += 1
                try:
                    got = run(model, sample.forward_input, scaler.backward)
                    assert not want.isfinite().all() or not want.any() or error(got, want) < 0.1, "far from fp32"
                    assert (
                        not list(plain.parameters()) or grads(model).isfinite().all() == grads(plain).isfinite().all()
                    )
                except Exception as problem:
                    found[f"{info.name} {sample.desc}"] = f"{type(problem).__name__}: {problem}".splitlines()[0][:160]
    assert tried > len(module_db)
    return found


@pytest.mark.parametrize(("level", "half"), [("O1", F16), ("O2", BF16)], ids=str)
def test_in_the_scope(level, half):
    assert failures(level, half, 4, capture=False) == {}


@pytest.mark.slow
def test_in_graphs():
    assert failures("O2", F16, 1, capture=True) == {}
