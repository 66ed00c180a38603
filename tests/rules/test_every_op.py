"""torch's own operator samples, with half and mixed inputs. Nothing that runs in fp32 may raise."""

import itertools

import pytest
import torch
from kit import BF16, F16, F32, Net
from torch.utils._pytree import tree_leaves, tree_map

import ampfx
from ampfx.rules._catalog import Kind, _find, op_of

pytest.importorskip("expecttest")
pytest.importorskip("numpy")
# Importing torch's test helpers freezes torch.backends; leaving this block thaws it again.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

OPS = [info for info in op_db if F32 in info.supported_dtypes("cpu")]
pytestmark = pytest.mark.filterwarnings("ignore")

# Which of a call's floating tensors are half.
PATTERNS = {"all": lambda at: True, "first": lambda at: at == 0, "others": lambda at: at > 0}


def with_dtypes(sample, half, is_half, wants_gradient):
    """The sample's arguments, rounded to the half type, and stored in it where `is_half` says."""
    counter = itertools.count()

    def convert(value):
        if not isinstance(value, torch.Tensor) or value.dtype is not F32 or value.layout is not torch.strided:
            return value
        rounded = value.detach().to(half).to(half if is_half(next(counter)) else F32)
        return rounded.requires_grad_(wants_gradient and value.requires_grad).clone()

    return tree_map(convert, ((sample.input, *sample.args), sample.kwargs))


def forward_and_backward(call, args, kwargs):
    results = [value for value in tree_leaves(call(args, kwargs)) if isinstance(value, torch.Tensor)]
    trained = [value for value in results if value.requires_grad and value.layout is torch.strided]
    torch.autograd.backward(trained, [torch.ones_like(value) for value in trained])
    return [(value.shape, value.is_floating_point(), value.is_complex()) for value in results]


def sweep(function, samples, model, half):
    """The number of calls that ran in fp32, and so were tried."""
    tried = 0
    for sample in samples:
        for gradient in (True, False):
            try:
                want = forward_and_backward(
                    lambda a, k: function(*a, **k), *with_dtypes(sample, half, lambda at: False, gradient)
                )
            except Exception:
                continue
            floats = sum(
                getattr(leaf, "dtype", None) is F32 for leaf in tree_leaves((sample.input, sample.args, sample.kwargs))
            )
            for pattern in list(PATTERNS.values())[: 3 if floats > 1 else 1]:
                assert forward_and_backward(model, *with_dtypes(sample, half, pattern, gradient)) == want
                tried += 1
            break
    return tried


def size_of(sample):
    return sum(leaf.numel() for leaf in tree_leaves((sample.input, sample.args)) if isinstance(leaf, torch.Tensor))


def failures(ops, modes, count, capture):
    found, tried = {}, 0
    for info in ops:
        # `sample_inputs` itself walks the stack to name the running test, which takes far longer than the ops.
        samples = list(itertools.islice(info.sample_inputs_func(info, "cpu", F32, info.supports_autograd), 200))
        samples = [sample for sample in samples if size_of(sample) < 20_000]
        samples = samples[:: -max(1, len(samples) // count)][:count]
        for function, (level, half) in itertools.product(filter(None, (info.op, info.inplace_variant)), modes):
            model = Net(lambda m, args, kwargs, function=function: function(*args, **kwargs))
            try:
                tried += sweep(function, samples, ampfx.transform(model, level, dtype=half, capture=capture)[0], half)
            except Exception as error:
                found[f"{info.formatted_name} {level} {half}"] = f"{type(error).__name__}: {error}".splitlines()[0][
                    :160
                ]
    assert tried > len(ops)
    return found


@pytest.mark.parametrize("part", range(2))
def test_in_the_scope(part):
    assert failures(OPS[part::2], [("O1", BF16), ("O1", F16), ("O3", BF16), ("O3", F16)], 6, capture=False) == {}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_in_graphs(part):
    assert failures(OPS[part::2], [("O1", (BF16, F16)[part])], 1, capture=True) == {}


def test_the_lists_that_run_in_half_have_cuda_kernels():
    """torch's samples also say which dtypes each op takes on CUDA."""
    lacking = set()
    for info in op_db:
        function = _find(info.name)
        if function is not None and op_of(function).kind in (Kind.ALLOW, Kind.FOLLOW, Kind.PROMOTE):
            supported = info.supported_dtypes("cuda") & (
                info.supported_backward_dtypes("cuda") if info.supports_autograd else {F32, F16}
            )
            if F32 in supported and F16 not in supported:
                lacking.add(info.formatted_name)
    assert lacking == set()
