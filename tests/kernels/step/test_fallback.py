"""A kernel is checked once at its first use, and gives way to the reference if it is wrong or will not compile."""

import copy
import types

import pytest
import torch
from kit import mlp, step, weights

import ampfx
from ampfx.inspection.explain import _step
from ampfx.kernels.step import _reference, _select
from ampfx.optim import _step_passes, _unscale_batches, _update_plan


@pytest.fixture
def use(monkeypatch):
    def install(**replaced):
        kernels = types.SimpleNamespace(**{**vars(_reference), **replaced})
        return select(_select.DeviceKernels({"Triton": kernels}))

    def select(chosen):
        for module in (_step_passes, _step, _unscale_batches, _update_plan):
            monkeypatch.setattr(module, "kernels_for", lambda device: chosen)
        _step_passes.compiled.cache_clear()

    install.select = select
    yield install
    _step_passes.compiled.cache_clear()


def train(model):
    model, scaler = ampfx.transform(copy.deepcopy(model), "O2", capture=False)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        step(model, scaler, optimizer, torch.ones(2, 8))
    return model


def will_not_compile(*args):
    raise RuntimeError("ptxas fatal")


def ignores_the_flag(batch, settings, total):
    _reference.update(batch, settings, total.nan_to_num(posinf=1.0))


def slightly_wrong(batch, settings, total):
    _reference.update(batch, [group._replace(lr=group.lr * 1.01) for group in settings], total)


@pytest.mark.parametrize("update", [will_not_compile, ignores_the_flag, slightly_wrong])
def test_a_bad_kernel_warns_once_and_never_touches_the_model(use, update):
    plain = mlp()
    use()
    want = weights(train(plain))
    use(update=update)
    with pytest.warns(UserWarning, match="Triton kernel for update failed") as caught:
        model = train(plain)
    assert len([warning for warning in caught if "failed" in str(warning.message)]) == 1
    assert torch.equal(weights(model), want)
    plan = ampfx.explain(model, torch.ones(2, 8))
    assert {kernel.name: kernel.implementation for kernel in plan.kernels} == {
        "unscale": "Triton",
        "update": "reference",
    }
    assert "failed its first-use check" in str(plan)


def test_a_good_kernel_is_checked_once_and_then_used(use):
    sizes = []
    use(update=lambda batch, *rest: (sizes.append(batch.weights[0].numel()), _reference.update(batch, *rest)))
    train(mlp())
    assert sizes == [4099, 4099, 128, 128, 128]


def test_without_the_compiler_explain_says_so_and_a_large_model_warns(use, monkeypatch):
    monkeypatch.setitem(_select._FAST, "cpu", ("Numba", "no_such_module", "Install it."))
    use.select(_select.kernels_for.__wrapped__(torch.device("cpu")))
    assert "Numba could not be imported" in str(ampfx.explain(train(mlp()), torch.ones(2, 8)))
    with pytest.warns(UserWarning, match="slow reference kernels.*Install it"):
        train(torch.nn.Linear(8, 150_000))
