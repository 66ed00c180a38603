"""Each fused op's `torch.library` form, which comes from the same declaration as its eager form."""

import importlib
import pkgutil

import pytest
import torch
from kit import BF16, F32, error

import ampfx
from ampfx.kernels import layers
from ampfx.kernels.runtime._fused_op import FusedOp

FOLDERS = [importlib.import_module(f"{layers.__name__}.{each.name}") for each in pkgutil.iter_modules(layers.__path__)]
OPS = {op.name: op for folder in FOLDERS for op in vars(folder).values() if isinstance(op, FusedOp)}
# The dtypes of a call of each. Its declaration makes the samples from them.
CALLS = {
    "activation": (BF16,),
    "attention": (BF16, BF16, BF16, F32),
    "batch_norm": (BF16, F32),
    "cross_entropy": (BF16,),
    "dropout": (BF16, None, None),
    "norm": (BF16, "bf16"),
    "rotation": (BF16, F32, F32, "bf16"),
}
every_op = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.each_device] if "cuda" in op.devices else []) for name, op in OPS.items()],
)


def samples(name):
    op = OPS[name]
    if not op.has_kernels(torch.empty(0).device):
        pytest.skip("needs Numba, or on a GPU Triton")
    return list(op.samples(*(BF16 if each == "bf16" else each and torch.empty(0, dtype=each) for each in CALLS[name])))


def with_gradients(function, args, **options):
    result = function(*args)
    inputs = [arg for arg in args if getattr(arg, "requires_grad", False)]
    grad = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, inputs, grad, **options)


def test_each_op_is_covered():
    assert OPS.keys() == CALLS.keys()


@every_op
def test_opcheck(name):
    for args in samples(name):
        torch.library.opcheck(getattr(torch.ops.ampfx, name).default, args)


@every_op
def test_opcheck_of_the_backward(name):
    op = OPS[name]
    for args in samples(name):
        needs = [getattr(arg, "requires_grad", False) for arg in args]
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        result, statistics = op.library_op(*args)
        kept = [statistics, result if op.saves_result(*args) else None]
        torch.library.opcheck(getattr(torch.ops.ampfx, f"{name}_backward"), (result.sin(), kept, needs, *args))


@every_op
def test_it_gives_the_eager_forms_bits_and_stays_one_op_under_a_compiler(name):
    op, graphs = OPS[name], []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep, bw_compiler=keep)
    compiled = torch.compile(lambda *args: getattr(torch.ops.ampfx, name)(*args)[0], backend=backend, fullgraph=True)
    args = samples(name)[0]
    want = with_gradients(lambda *args: op.run(op.kernels_for(args), *args)[0], args)
    torch.testing.assert_close(with_gradients(compiled, args), want, rtol=0, atol=0)
    for graph, called in zip(graphs, (name, f"{name}_backward"), strict=True):
        assert f"torch.ops.ampfx.{called}.default" in graph.code


def test_it_has_a_second_derivative():
    op, args = OPS["activation"], samples("activation")[0]
    slopes = (
        with_gradients(each, args, create_graph=True)[1] for each in (lambda *a: op.library_op(*a)[0], op.definition)
    )
    assert error(*(torch.autograd.grad(slope.sum(), args[0])[0] for slope in slopes)) < 0.01


def test_arguments_that_no_kernel_takes_are_refused():
    x = samples("activation")[0][0]
    with pytest.raises(ampfx.AmpfxError, match="none for these arguments"):
        torch.ops.ampfx.activation(x, x[:1], "silu")
