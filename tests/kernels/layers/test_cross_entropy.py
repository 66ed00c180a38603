"""Cross-entropy's kernels against float64. `test_triton_interpreter` runs this file on the Triton ones."""

import importlib
import math

import pytest
import torch
import torch.nn.functional as F
from implementations import CASES, load
from kit import BF16, F16, error

from ampfx.kernels.layers.cross_entropy import ROW_LOSSES


@pytest.fixture(params=[case for case in CASES if case.values[0][0] in ("_numba", "_triton")])
def run(request):
    kernels = importlib.import_module(f"ampfx.kernels.layers.cross_entropy.{request.param[0]}")
    device = load(request.param)[1]

    def both_ways(logits, target, smoothing, grad):
        args = logits.to(device), target.to(device), -100, smoothing
        losses, *kept = ROW_LOSSES.run_forward(kernels, args)
        return losses.cpu(), kernels.backward(grad.to(device), kept, (True,), *args)[0].cpu()

    return both_ways


@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("classes", "shift", "smoothing"), [(2, 0, 0.0), (11, 0, 0.1), (4099, -100, 0.0), (2048, 30, 0.1)]
)
def test_losses_and_gradients(run, dtype, classes, shift, smoothing):
    logits, grad = (torch.randn(classes, 5) * 3 + shift).to(dtype).t(), torch.rand(5) + 1
    target, wide = torch.tensor([0, classes - 1, -100, 1, 1]), logits.double().requires_grad_()
    want = F.cross_entropy(wide, target, reduction="none", label_smoothing=smoothing)
    want.backward(grad.double())
    losses, gradient = run(logits, target, smoothing, grad)
    assert error(losses, want) < 1e-6
    assert error(gradient, wide.grad) < torch.finfo(dtype).eps / 2
    assert not gradient[2].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy, in the interpreter.
def test_masked_classes_are_harmless_and_an_overflow_is_passed_on(run):
    logits = torch.zeros(3, 4100, dtype=F16)
    logits[0, :4098], logits[1, 7], logits[2, 7] = -math.inf, math.inf, math.nan
    losses, gradient = run(logits, torch.tensor([4099] * 3), 0.0, torch.ones(3))
    assert losses[0].item() == pytest.approx(math.log(2))
    assert gradient[0, -3:].tolist() == [0, 0.5, -0.5]
    assert not losses[1:].isfinite().any()
    assert not gradient[1:].isfinite().all(1).any()
