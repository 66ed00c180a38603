"""Decides when a step of decoding gets one graph for the whole model.

Blocks that share their graphs start quickly, but a cache cuts each of them in four, and for one token the cuts cost the
host more than the ops do. So a method such as `generate` shares them in its first call, and for each prompt. From its
second call on, the steps after the prompt are captured whole.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ampfx._torch.dynamo import let_sizes_vary


class Decoding:
    """One model's record of the steps that have run with a cache."""

    def __init__(self) -> None:
        self._last: dict[Any, tuple[weakref.ref[Any], list[torch.Size] | None]] = {}
        """By signature: the call that made the last step, and until one is whole the shapes that it was given."""
        self._repeated: set[Any] = set()

    def is_whole(self, call: Any, tensors: Callable[[], list[torch.Tensor]]) -> bool:
        """Note a step of this call. `tensors()` gives its inputs, the cache's among them."""
        last_call, shapes = self._last.get(call.signature, (None, []))
        is_prompt = last_call is None or last_call() is not call
        if is_prompt and last_call is not None:
            self._repeated.add(call.signature)
        is_whole = not is_prompt and call.signature in self._repeated
        if shapes is not None and not is_prompt:
            inputs = tensors()
            if is_whole:  # Dynamo would trace it all once more to find which sizes vary.
                for tensor, shape in zip(inputs, shapes, strict=False):
                    pairs = enumerate(zip(tensor.shape, shape, strict=False))
                    let_sizes_vary(tensor, [at for at, (size, last) in pairs if size != last])
            shapes = None if is_whole else [each.shape for each in inputs]
        self._last[call.signature] = weakref.ref(call), shapes
        return is_whole
