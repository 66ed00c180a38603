"""Each check that matches one of torch's private strings or frame names. If torch changes one, it fails here aloud."""

import ast
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.fsdp
from kit import falls_back
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ampfx
from ampfx._errors import is_out_of_memory
from ampfx._torch import autograd, dynamo, fx, modes, modules, private, tensors
from ampfx.capture._reasons import reason_for
from ampfx.optim._leaves import leaves_of


@pytest.fixture
def x():
    return torch.ones(2, requires_grad=True)


def graph_of(function, *args):
    graphs = []
    torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)(*args)
    return graphs[0]


def test_a_checkpoints_hooks_and_its_recomputation(x):
    seen = []

    def body(x):
        hooks = autograd.top_saved_tensor_hooks(False)
        seen.append((bool(hooks) and autograd.is_checkpoint_hook(hooks[1]), autograd.in_reentrant_backward()))
        return x.sin()

    for reentrant in (False, True):
        checkpoint(body, x, use_reentrant=reentrant).sum().backward()
    assert seen == [(True, False), (False, False), (False, False), (False, True)]


def test_a_reentrant_checkpoints_node(x):
    assert leaves_of([checkpoint(torch.sin, x, use_reentrant=True)]).has_reentrant_checkpoint


_in_function = dynamo.constant_folded(lambda: dynamo.tracing_custom_function())


@pytest.mark.parametrize("cast_inputs", [torch.float32, None])
def test_custom_fwd(cast_inputs, x):
    class Asks(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, x):
            return x * (_in_function() if torch.compiler.is_compiling() else modes.running_function_asks_for_fp32())

        @staticmethod
        def backward(ctx, grad):
            return grad

    assert Asks.apply(x).any() == (cast_inputs is torch.float32)
    for each in (x, x.detach()):
        assert torch.compile(lambda x: Asks.apply(x) + 2 * _in_function(), backend="eager")(each).tolist() == [1, 1]


_survives_break = dynamo.constant_folded(lambda: getattr(dynamo.traced_through_compile(), "survives_break", None))


@falls_back
def test_code_with_its_own_compile(x):
    function = torch.compile(lambda x: (x + 1, _survives_break()), backend="eager")
    assert dynamo.is_compiled(function)
    assert not dynamo.is_compiled(torch.compiler.disable(lambda x: x))
    assert torch.compile(lambda x: (function(x)[1], _survives_break()), backend="eager")(x) == (True, None)

    model = nn.Sequential(nn.Linear(2, 2), torch.compile(nn.Sequential(nn.Tanh()), backend="eager"))
    with pytest.warns(UserWarning, match="Sequential keeps its own torch.compile"):
        ampfx.transform(model)[0](x)


def test_calls_from_a_compiled_graph(x):
    found = []

    class Watches(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if not torch.compiler.is_dynamo_compiling() and "sin" in str(func):
                found.append(dynamo.is_compiled_code(func, sys._getframe().f_back))
            return func(*args, **kwargs or {})

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            with Watches():
                return compiled(*args)

        return run

    torch.compile(lambda x: x.sin(), backend=backend)(x)
    with Watches():
        torch.ops.aten.sin.default(x)
    assert found == [True, False]


def test_the_nodes_that_dynamo_writes(x):
    def contexts():
        return create_selective_checkpoint_contexts([])

    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            y = x + 1
        with torch.inference_mode():
            z = x + 2
        return y, z, checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)

    graph = graph_of(function, x)
    nodes = list(graph.graph.nodes)
    assert sum(fx.is_grad_mode_switch(node.target) for node in nodes) == 4
    assert sum(map(fx.enables_autocast, nodes)) == sum(fx.is_checkpoint_op(node.target) for node in nodes) == 1
    assert fx.selective_options(next(graph.children())) == {"context_fn": contexts}
    assert fx.example_value(nodes[0]).shape == (2,)


def test_what_dynamo_says_of_modules_and_breaks(x):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_buffer("mask", torch.ones(2))
    graph = graph_of(lambda x: model(x) * model[0].mask, x)
    stacks = [key for node in graph.graph.nodes for key in node.meta.get("nn_module_stack", ())]
    assert str(id(model[0])) in stacks
    assert (tensors.is_module_state(model[0].mask), tensors.is_module_state(x)) == (True, False)

    def breaks(x):
        dynamo.graph_break(msg="our reason")
        return x

    graph_of(lambda x: breaks(x + 1), x)
    assert reason_for(torch._dynamo.utils.graph_break_reasons[-1].reason) == "our reason"


def test_an_optimizers_hooks_and_a_schedulers_step(x):
    optimizer = torch.optim.SGD([x])
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    assert modules.runs_step_hooks(optimizer)
    assert not modules.has_own_step(optimizer)
    modules.count_as_stepped(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # It warns if it comes before the optimizer's step.
        scheduler.step()


def test_the_methods_that_are_overridden():
    assert hasattr(nn.Module, modules.REPLICATE)
    assert hasattr(torch.distributed.fsdp.FSDPModule, "_get_fsdp_state")


def test_the_cpus_allocator_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)


def test_this_torch_has_each_name_that_is_bound_at_import():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in Path(autograd.__file__).parent.glob("*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    paths = [call.args[0].value for call in calls if getattr(call.func, "id", None) == "private"]
    assert paths
    assert [path for path in paths if getattr(private(path), "__module__", None) == "ampfx._torch"] == []


def test_a_name_that_torch_lacks_fails_only_when_it_is_called():
    lacking = private("_C._no_such_name")
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._no_such_name.*install"):
        lacking()
