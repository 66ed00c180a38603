"""Our linear layer and convolution against torch's in float64, on each kind of instruction that this CPU has."""

import functools
import importlib
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from kit import BF16

from ampfx.kernels.layers._convolution import CONVOLUTION, Axis
from ampfx.kernels.layers._linear import LINEAR

pytest.importorskip("numba")


@pytest.fixture(params=["WIDENED", "PAIRS", "TILES"], autouse=True)
def engine(request, monkeypatch):
    from ampfx.kernels import _numba_tiles

    if getattr(_numba_tiles, request.param) not in _numba_tiles.engines():
        pytest.skip("this CPU lacks the instructions")
    monkeypatch.setattr("ampfx.kernels._numba_products.ENGINE", getattr(_numba_tiles, request.param))
    forget_launches()
    yield
    forget_launches()


def forget_launches():
    for layer in ("linear", "convolution"):
        kernels = importlib.import_module(f"ampfx.kernels.layers._{layer}_numba")
        kernels._forward.cache_clear()
        kernels._backward.cache_clear()


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def whole(*shape):
    """Small whole numbers, whose sums are exact in fp32. NaN lies on both sides, for a read out of bounds to find."""
    padded = F.pad(torch.randint(-3, 4, shape).flatten().to(BF16), (77, 77), value=torch.nan)
    return padded[77:-77].view(shape)


def is_exact(operation, definition, tensors, *options, needs=(True, True, True)):
    """The result and the gradients must be the true ones, rounded once."""
    half = [None if t is None else t.detach().requires_grad_(need) for t, need in zip(tensors, needs, strict=True)]
    wide = [None if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in half]
    assert operation.kernels_for((*half, *options)) is not None
    got, want = operation(*half, *options), definition(*wide)
    grad = whole(*got.shape)
    got_grads, want_grads = (
        torch.autograd.grad(out, [t for t in inputs if t is not None and t.requires_grad], grad.to(out.dtype))
        for out, inputs in ((got, half), (want, wide))
    )
    return all(map(torch.equal, (got, *got_grads), (each.to(BF16) for each in (want, *want_grads))))


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (5, 3, 7), (6, 64, 64), (289, 33, 65), (47, 777, 17), (31, 19, 2100), (700, 130, 300), (5001, 17, 49)],
    ids=str,
)
def test_linear(sizes):
    rows, depth, columns = sizes
    assert is_exact(LINEAR, F.linear, (whole(rows, depth), whole(columns, depth), whole(columns)))
    assert is_exact(LINEAR, F.linear, (whole(rows, depth), whole(depth, columns).T, None))


@pytest.mark.parametrize("shape", [(3, 77, 3), (3, 2, 33), (5, 7, 32), (9, 512, 9), (2, 31, 3), (2, 45, 70)], ids=str)
def test_transposes(shape):
    from ampfx.kernels._numba_matrices import transposed

    matrices = whole(*shape)
    assert transposed(matrices).is_contiguous()
    assert torch.equal(transposed(matrices), matrices.mT)


def test_linear_reads_any_layout():
    inputs = whole(21, 4, 3).permute(2, 1, 0), whole(9, 50)[:, 3:24], whole(21).expand(8, 21), whole(21), whole(21, 9).T
    weights = whole(70, 42)[:, ::2], whole(70, 30)[:, :21], whole(21).expand(70, 21), whole(70, 1).expand(70, 21)
    for x, weight in itertools.product(inputs, weights):
        assert is_exact(LINEAR, F.linear, (x, weight, whole(140)[::2])), (x.stride(), weight.stride())


def convolves_exactly(x, weight, bias, axes, channels_last=True, **needs):
    stride, padding, dilation = zip(*axes, strict=True)
    definition = functools.partial(F.conv2d, stride=stride, padding=padding, dilation=dilation)
    return is_exact(CONVOLUTION, definition, (x, weight, bias), axes, channels_last, **needs)


@pytest.mark.usefixtures("threads")
def test_convolutions_of_random_geometry():
    pick = random.Random(0).choice
    for _ in range(60):
        axes = tuple(Axis(pick([1, 1, 2, 3]), pick([0, 1, 1, 4]), pick([1, 1, 2])) for _ in range(2))
        taps, inputs, outputs = (pick([1, 2, 3]), pick([1, 3, 5])), pick([1, 3, 16, 67]), pick([1, 17, 70])
        sizes = [axis.dilation * (size - 1) + pick([1, 2, 9]) for axis, size in zip(axes, taps, strict=True)]
        x, weight = whole(pick([1, 2, 17, 33]), *sizes, inputs).permute(0, 3, 1, 2), whole(outputs, inputs, *taps)
        x, weight = pick([x, x.contiguous()]), pick([weight, weight.to(memory_format=torch.channels_last)])
        case = x.shape, weight.shape, axes
        assert convolves_exactly(x, weight, pick([None, whole(outputs)]), axes, pick([True, False])), case


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("images", "inputs", "outputs", "side"), [(19, 16, 20, 17), (2, 400, 300, 3), (1, 3, 16, 90)])
def test_convolutions_of_several_blocks(images, inputs, outputs, side):
    assert convolves_exactly(whole(images, inputs, side, side), whole(outputs, inputs, 3, 3), None, (Axis(1, 1),) * 2)


@pytest.mark.parametrize("needs", [(True, False, False), (False, True, False), (False, False, True)], ids=str)
def test_only_what_the_wanted_gradients_read_is_saved(needs):
    tensors = whole(9, 20), whole(17, 20), whole(17)
    assert is_exact(LINEAR, F.linear, tensors, needs=needs)
    images = whole(2, 20, 4, 4), whole(17, 20, 3, 3), whole(17)
    assert convolves_exactly(*images, (Axis(),) * 2, needs=needs)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        LINEAR(*(tensor.detach().requires_grad_(need) for tensor, need in zip(tensors, needs, strict=True)))
    assert saved == [(17, 20)] * needs[0] + [(9, 20)] * needs[1]


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_inf_and_nan_reach_what_they_touch_and_nothing_else(poison):
    x, weight = torch.ones(7, 33, dtype=BF16), torch.ones(65, 33, dtype=BF16)
    x[6, 32] = poison
    out = LINEAR(x.requires_grad_(), weight.requires_grad_(), None)
    out.backward(torch.ones_like(out))
    assert (~out.isfinite()).nonzero().tolist() == [[6, column] for column in range(65)]
    assert (~weight.grad.isfinite()).nonzero().tolist() == [[row, 32] for row in range(65)]
    assert x.grad.eq(65).all()


def test_sums_are_in_fp32_and_products_keep_every_bit():
    x = torch.full((16, 4096), 1 + 2**-7, dtype=BF16)
    weight = torch.tensor([1 + 2**-7, -1.0], dtype=BF16).repeat(16, 2048)
    assert LINEAR(x, weight, None).eq(16 + 2**-3).all()
