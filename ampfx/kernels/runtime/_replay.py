"""Repeats the torch calls and launches of a layer's function, without the Python that chose them.

A GPU waits for its host, which spends more on a layer's decisions than on its launches. Those depend only on the
arguments' signature. So once a signature has come a few times, one call is recorded as a script.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ampfx.kernels.runtime._recorder import RECORDER, Recorder, count_observers

Signature = tuple[Any, ...]
_CALLS_BEFORE_RECORDING, MOST_SIGNATURES = 8, 4096
ORDINARY = (torch.Tensor, torch.nn.Parameter)


def signature_of(args: Sequence[Any]) -> Signature:
    """All but the numbers of some dense tensors, and any other arguments themselves."""
    return tuple(
        [(x.shape, x.stride(), x.dtype, x.requires_grad, x.data_ptr() % 16) if type(x) in ORDINARY else x for x in args]
    )


def may_replay(first: torch.Tensor, others: Sequence[Any] = ()) -> bool:
    """Whether a call on these arguments is worth a recording, and has no observer that could need other ops."""
    if type(first) not in ORDINARY or not first.is_cuda or count_observers():
        return False
    return all(each is None or type(each) in ORDINARY for each in others)


class Replayed:
    """A function, without gradients, whose calls depend on nothing but the signature of its arguments.

    Those are hashable, or tensors. One that reads numbers, or another tensor, is just called each time.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._known: dict[Signature, Any] = {}
        """For each signature, how often it has come, and later what runs it."""

    def __call__(self, device: torch.device, *args: Any) -> Any:
        # A script launches on the current device, and autocast would cast the operands of its ops again.
        is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
        if is_elsewhere or RECORDER.get() is not None or torch.is_autocast_enabled("cuda"):
            return self.function(*args)
        key = device, signature_of(args)
        known = self._known.get(key, 0)
        if type(known) is not int:
            return self.function(*args) if known is None else known([*args])
        if len(self._known) >= MOST_SIGNATURES:
            self._known.clear()
        self._known[key] = known + 1
        tensors = [id(each) for each in args if isinstance(each, torch.Tensor)]
        if known < _CALLS_BEFORE_RECORDING or len(set(tensors)) < len(tensors):  # A later call's might be two.
            return self.function(*args)
        recorder = Recorder(is_trial=False)
        with recorder.recording(args) as script:
            result = self.function(*args)
        script.result = recorder.source(result, is_result=True)
        self._known[key] = None if recorder.is_spoilt else script.function()
        return result
