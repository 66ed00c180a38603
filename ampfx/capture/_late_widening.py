"""Widens a half tensor just before a write that half would round, where no graph could do so when it was made.

rows = score.new_zeros(n, 2)
rows[:, 1] = label      # From here on `rows` is fp32, as the same object, so a label above 256 stays exact.
"""

from __future__ import annotations

import weakref

import torch

from ampfx._dtypes import FP32, HALF, WIDE_INTEGERS
from ampfx._torch.modes import transforms_ops, unseen_by_dispatch_modes
from ampfx._torch.tensors import base_of, is_plain, tensors_on_storage
from ampfx.rules._catalog import Op
from ampfx.rules._decide import values_written
from ampfx.rules._marks import Feed, Feeds
from ampfx.rules._operands import Args, Kwargs, tensors_in


class UsersTensors:
    """The half tensors that a call did not make, and whose dtype must stay. It keeps none of them alive."""

    def __init__(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> None:
        self._module = weakref.ref(module)
        self._inputs = [weakref.ref(each) for each in tensors_in(args, kwargs) if each.dtype in HALF]

    def share(self, base: torch.Tensor) -> bool:
        module = self._module()
        tensors = [*(ref() for ref in self._inputs), *(() if module is None else module.buffers())]
        return any(each is not None and base_of(each) is base for each in tensors)


def writes_data(feeds: Feeds, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call writes integers, or fp32 values that no parameter feeds, such as positions or their bias."""
    return any(
        value.dtype in WIDE_INTEGERS or (value.dtype is FP32 and value.ndim > 0 and feeds.of(value) is Feed.DATA)
        for value in values_written(op, args, kwargs)
    )


def widen_in_place(feeds: Feeds, target: torch.Tensor, users_own: UsersTensors) -> bool:
    """Give `target` and its base fp32 memory, and say whether that could be done.

    It cannot if a third tensor shares their memory, since that one would no longer see their writes. Autograd needs no
    change: it casts each gradient to the dtype that its node has recorded.
    """
    base = base_of(target)
    both = [base] if base is target else [base, target]
    if transforms_ops() or feeds.is_parameter(target) or any(not is_plain(t) or t.dtype != base.dtype for t in both):
        return False
    if tensors_on_storage(base) != len(both) or users_own.share(base):
        return False
    feed = feeds.of(target)
    with torch.inference_mode(base.is_inference()), unseen_by_dispatch_modes():
        wide = base.detach().as_strided((base.untyped_storage().nbytes() // base.itemsize,), (1,), 0).float()
        for each in both:
            each.data = wide.as_strided(each.shape, each.stride(), each.storage_offset())
    feeds.mark(target, feed)
    return True
