"""Attention's `torch.library` form, which comes from the same declaration as its eager form."""

import pytest
import torch
from kit import BF16, error

import ampfx
from ampfx.kernels.layers.attention import ATTENTION, LIBRARY_OP

pytest.importorskip("numba")


def samples():
    return list(ATTENTION.samples(*[torch.empty(0, dtype=BF16)] * 3, torch.empty(0)))


def with_gradients(function, args, **options):
    result = function(*args)
    inputs = [arg for arg in args if getattr(arg, "requires_grad", False)]
    grad = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, inputs, grad, **options)


def test_opcheck():
    for args in samples():
        torch.library.opcheck(LIBRARY_OP, args)


def test_opcheck_of_the_backward():
    for args in samples():
        needs = [getattr(arg, "requires_grad", False) for arg in args]
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        result, statistics = LIBRARY_OP(*args)
        torch.library.opcheck(torch.ops.ampfx.attention_backward, (result.sin(), [statistics, None], needs, *args))


def test_it_gives_the_eager_forms_bits_and_stays_one_op_under_a_compiler():
    graphs, args = [], samples()[0]

    def keep(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep, bw_compiler=keep)
    compiled = torch.compile(lambda *args: LIBRARY_OP(*args)[0], backend=backend, fullgraph=True)
    want = with_gradients(lambda *args: ATTENTION.run(ATTENTION.kernels_for(args), *args)[0], args)
    torch.testing.assert_close(with_gradients(compiled, args), want, rtol=0, atol=0)
    for graph, called in zip(graphs, ("attention", "attention_backward"), strict=True):
        assert f"torch.ops.ampfx.{called}.default" in graph.code


def test_it_has_a_second_derivative():
    args, forms = samples()[0], (lambda *args: LIBRARY_OP(*args)[0], ATTENTION.definition)
    slopes = (with_gradients(each, args, create_graph=True)[1] for each in forms)
    assert error(*(torch.autograd.grad(slope.sum(), args[0])[0] for slope in slopes)) < 0.01


def test_arguments_that_no_kernel_takes_are_refused():
    q, k, *others = samples()[0]
    with pytest.raises(ampfx.AmpfxError, match="none for these arguments"):
        LIBRARY_OP(q, k[..., :1], *others)
