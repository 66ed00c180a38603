"""A stand-in for a CUDA graph's replay, which the null GPU's driver cannot give.

It records each op and Triton launch of a capture, with the very tensors and numbers that they were given. A replay runs
those again into the same memory, and no other Python. So a host value or an address that ought to change between steps
is as frozen here as on a GPU. Unlike a GPU, the null GPU also computes during the capture.
"""

import contextlib
from unittest import mock

import torch
from torch.cuda import CUDAGraph, graph
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from null_gpu import launch


def captured(work):
    """A graph of `work`, on the null GPU or a real one, and its result. It has then run once."""
    if launch.is_loaded():
        with (recorded := RecordedGraph()).capturing():
            return recorded, work()
    with graph(real := CUDAGraph()):
        result = work()
    real.replay()
    return real, result


@contextlib.contextmanager
def graphs_are_recorded():
    """For torch's own code that makes graphs, such as `make_graphed_callables`."""
    with (
        mock.patch("torch.cuda.CUDAGraph", RecordedGraph),
        mock.patch("torch.cuda.graph", lambda recorded, **options: recorded.capturing()),
    ):
        yield


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    @classmethod
    def ignore_compile_internals(cls):
        """Or Dynamo would leave a model's graphs out while this mode is on."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # Only the ops inside a subclass launch kernels.
        result = func(*args, **kwargs or {})
        is_launch = any(getattr(each, "is_cuda", False) for each in tree_leaves((args, result)))
        if is_launch and not func.is_view and "empty" not in func.__name__:
            # A second owner would keep autograd from taking a gradient as it is.
            call = torch.utils._pytree.tree_map_only(torch.Tensor, _alias, (args, kwargs or {}, result))
            self._calls.append((func, *call[:2], None if func._schema.is_mutable else call[2]))
        return result

    @contextlib.contextmanager
    def capturing(self):
        from ampfx.kernels.step import _triton

        def recorded_launch(*args, original=_triton.launch, **kwargs):
            self._calls.append((original, args, kwargs, None))
            with _disable_current_modes():
                original(*args, **kwargs)

        with graph(CUDAGraph()), mock.patch.object(_triton, "launch", recorded_launch), self:
            yield

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, results in self._calls:
            again = function(*args, **kwargs)
            for result, new in zip(tree_leaves(results), tree_leaves(again), strict=False):
                if isinstance(result, torch.Tensor):
                    result.copy_(new)


def _alias(tensor):
    return torch.ops.aten.alias(tensor)
