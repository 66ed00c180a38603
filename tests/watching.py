"""What a call does on a GPU, seen in ways that work on a real one and on the null one."""

import copy
import warnings

import pytest
import torch
from kit import BF16, error, grads
from null_gpu import launch
from torch.profiler import ProfilerActivity, profile

import ampfx

levels = pytest.mark.parametrize("level", ["O1", "O2"])
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
null_gpu_only = pytest.mark.skipif(not launch.is_loaded(), reason="only the null GPU can show it")
_COMPOSITE = ("linear", "matmul", "to", "_to_copy", "contiguous", "clone")


def events_of(call):
    """The profiler's record of each op that `call()` runs, on this thread and on autograd's."""
    call()  # A capture runs ops too, on fake tensors.
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as run:
        call()
    return run.profiler.kineto_results.events()


def ops_in(call):
    """The name and the operands' shapes of each of torch's ops that `call()` runs, but for those inside others."""
    found, ends = [], {}
    for event in sorted(events_of(call), key=lambda each: (each.start_ns(), -each.end_ns())):
        name = event.name().removeprefix("aten::")
        if name != event.name() and name not in _COMPOSITE and event.start_ns() >= ends.get(event.start_thread_id(), 0):
            ends[event.start_thread_id()] = event.end_ns()
            found.append((name, event.shapes()))
    return found


def attention_kernels(call):
    """For each forward attention kernel, whether it is causal, whether it has a mask, and the heads of its keys."""
    found = []
    for event in events_of(call):
        name = event.name().removeprefix("aten::")
        if name == "_scaled_dot_product_attention_math":
            found.append("math")
        elif name.startswith("_scaled_dot_product_") and name.endswith("_attention"):
            schema = getattr(torch.ops.aten, name).default._schema
            at = {argument.name: place for place, argument in enumerate(schema.arguments)}
            has_mask = "attn_bias" in at and bool(event.shapes()[at["attn_bias"]])
            kind = "masked" if has_mask else "causal" if event.concrete_inputs()[at["is_causal"]] else "full"
            found.append((kind, event.shapes()[at["key"]][1]))
    return found


def waits_in(call):
    """How often `call()` waits for the device."""
    if launch.is_loaded():
        from null_gpu.counters import counted

        with counted() as counts:
            call()
        return counts.waits
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(each.message) for each in caught)


def on_gpu(plain, level="O1", **options):
    """A transformed copy of a CPU model, for a backward without the scaler."""
    defaults = {"dtype": BF16, "scaler": ampfx.Scaler(enabled=False)}
    return ampfx.transform(copy.deepcopy(plain).cuda(), level, **defaults | options)[0]


def assert_matches(model, plain, *inputs, tolerance=0.03, of=lambda out: out):
    """The output and the gradients on the GPU are those of the fp32 model on the CPU."""
    found = []
    for net, device in ((model, "cuda"), (plain, "cpu")):
        net.zero_grad()
        out = of(net(*[each.to(device) if torch.is_tensor(each) else each for each in inputs]))
        (out.cpu() * torch.linspace(0.5, 1.5, out.numel()).view(out.shape)).square().mean().backward()
        found.append((out.detach().cpu(), grads(net).cpu()))
    for got, want in zip(*found, strict=True):
        assert error(got, want) < tolerance
