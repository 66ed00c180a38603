"""Gives the null GPU's CUDA graphs their numbers.

As on a GPU, nothing is computed during a capture. Each op and Triton launch is recorded with the very addresses and
numbers that it was given, and a replay runs those, and no other Python. The record owns no memory. So a host value or
an address that ought to change between steps is as frozen here as on a GPU, and graphs that share a pool collide alike.
"""

import functools

import torch
from torch.cuda import CUDAGraph, graph
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_recording = []
"""The calls of the capture that is running, if one is."""


def captured(work):
    """A graph of `work`, on the null GPU or a real one, and its result. It has then run once."""
    with graph(made := CUDAGraph()):
        result = work()
    made.replay()
    return made, result


def is_recording():
    return bool(_recording)


def record(function, args, kwargs, results=None):
    with _disable_current_modes():
        _recording[-1].append((function, *tree_map_only(torch.Tensor, _frozen, (args, kwargs, results))))


def at_address(tensor, device):
    """A tensor on this device over another's memory, which it does not own."""
    memory = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _frozen(tensor):
    return at_address(tensor, tensor.device) if tensor.is_cuda or tensor.is_pinned() else tensor.clone()


@functools.cache
def adapt():
    begin, end, launch = CUDAGraph.capture_begin, CUDAGraph.capture_end, CUDAGraph.replay

    def capture_begin(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        self.calls = []
        _recording.append(self.calls)

    def capture_end(self):
        _recording.clear()
        end(self)

    @torch.no_grad()
    def replay(self):
        from null_gpu import counters

        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        offset = generator.get_offset()
        launch(self)
        if not self.calls:
            return
        generator.set_offset(offset)  # The ops advance it again.
        counts = counters.launches.value, counters.waits.value
        with torch._C._DisableAutocast():
            for function, args, kwargs, results in self.calls:
                again = function(*args, **kwargs)
                for result, new in zip(tree_leaves(results), tree_leaves(again), strict=False):
                    if isinstance(result, torch.Tensor) and result.data_ptr() != new.data_ptr():
                        result.copy_(new)
        counters.launches.value, counters.waits.value = counts

    CUDAGraph.capture_begin, CUDAGraph.capture_end, CUDAGraph.replay = capture_begin, capture_end, replay
