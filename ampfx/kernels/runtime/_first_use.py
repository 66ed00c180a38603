"""Checks each variant of a kernel against its reference before it touches a model."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from ampfx._errors import Notices, brief, is_out_of_memory
from ampfx._progress import progress
from ampfx._torch.modes import isolated
from ampfx.kernels.runtime._cuda_graphs import refuse_cold_capture

REFERENCE = "reference"
MOST_COLUMNS = 256
"""In a tile of a Triton program."""
_LOCK = threading.RLock()  # DataParallel's threads reach a kernel together, and Triton's cache is not thread-safe.


class FirstUseCheck:
    """A record of which implementation has passed its check, for each variant of some kernels."""

    def __init__(self) -> None:
        self.notices = Notices()
        self.passed: dict[Hashable, str] = {}
        self.replaced: dict[str, str] = {}
        """For each operation whose best kernel failed, the implementation that runs it instead."""

    def choose(
        self, key: Hashable, operation: str, device: torch.device, names: Iterable[str], check: Callable[[str], None]
    ) -> str:
        """The first of `names` for which `check` does not raise, or else `REFERENCE`. It is kept under `key`."""
        refuse_cold_capture(f"the kernel for {operation} has not been checked yet")
        chosen, failures = REFERENCE, []
        for name in names:
            try:
                with _LOCK, isolated(), progress(f"compiling the {name} kernel for {operation}"):
                    check(name)
            except Exception as error:  # Compilers raise many kinds.
                if is_out_of_memory(error):  # That is no fault of the kernel's, so the next call checks again.
                    raise
                failures.append(
                    f"the {name} kernel for {operation} failed its first-use check on {device} ({brief(error)})"
                )
            else:
                chosen = name
                break
        self.passed[key] = chosen
        if failures:
            self.replaced[operation] = chosen
            self.notices.once(operation, f"{failures[0]}. The slower {chosen} kernel runs in its place.")
        return chosen


def sample_tensor(shape: Sequence[int], like: torch.Tensor, phase: int) -> torch.Tensor:
    """A leaf in the dtype and on the device of a tensor. It draws no random numbers, which would change a run's."""
    places = torch.arange(phase, phase + torch.Size(shape).numel(), device=like.device, dtype=torch.float32)
    return places.square().sin().view(shape).to(like.dtype).requires_grad_()


def sample_like(tensor: torch.Tensor | None, shape: Sequence[int], phase: int) -> torch.Tensor | None:
    """`sample_tensor` for an optional argument."""
    return None if tensor is None else sample_tensor(shape, tensor, phase)


def sample_width(width: int) -> int:
    """A small width for which Triton compiles the kernel that it compiles for this one."""
    return width if width <= MOST_COLUMNS else MOST_COLUMNS + (3 if width % 16 else 16)
