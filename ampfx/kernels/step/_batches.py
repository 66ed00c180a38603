"""What the kernels work on. Each batch holds all the tensors of one device and one combination of dtypes."""

from __future__ import annotations

import dataclasses
import enum
import math
from typing import NamedTuple, Protocol

import torch


class Mode(enum.IntEnum):
    """What `unscale` does with `source * factor`."""

    READ = 0  # nothing: it only checks and measures the source
    WRITE = 1  # target = it
    ADD = 2  # target += it


class Rule(enum.IntEnum):
    """The optimizer's formula. Weight decay and Nesterov's momentum are `Settings` of it."""

    SGD = 0
    MOMENTUM = 1
    ADAM = 2
    ADAM_8BIT = 3


class Settings(NamedTuple):
    """One parameter group's numbers, in the order in which the kernels read them."""

    lr: float
    """For Triton's kernels, this and `decay` may be tensors on the device."""
    sign: float = 1.0
    l2: float = 0.0
    """Weight decay that is added to the gradient."""
    decay: float = 1.0
    """Decoupled weight decay, as the factor on the weight."""
    beta1: float = 0.0
    """Adam's first beta, or SGD's momentum."""
    beta2: float = 0.0
    eps: float = 0.0
    nesterov: float = 0.0
    max_norm: float = math.inf


class ScaleRule(NamedTuple):
    """The numbers by which a dynamic loss scale grows and backs off."""

    growth_factor: float
    backoff_factor: float
    growth_interval: int
    min_scale: float
    max_scale: float


CLIP_EPS = 1e-6  # As in torch.nn.utils.clip_grad_norm_.

# The loss scale's state is three fp32 numbers on the device.
SCALE, INVERSE, CLEAN_STEPS = range(3)


@dataclasses.dataclass
class Gradients:
    """The gradients that one launch of `unscale` takes.

    A target is fp32, in its source's layout; but if the dtypes agree and nothing is added, it is the source.
    """

    mode: Mode
    sources: list[torch.Tensor]
    targets: list[torch.Tensor]
    plain: bool = True
    """Each tensor is dense memory in fp32, fp16 or bf16, as the Triton and CPU kernels need."""
    squares: torch.Tensor | None = None
    """The result, once it has been unscaled. That must happen once, even if a later launch fails."""

    @property
    def device(self) -> torch.device:
        return self.sources[0].device

    @property
    def variant(self) -> tuple[Mode, torch.dtype, torch.dtype]:
        return self.mode, self.sources[0].dtype, self.targets[0].dtype


@dataclasses.dataclass
class Weights:
    """The weights that one launch of `update` takes, with their gradients and state.

    The tensors of one weight are dense and share its layout. Lists that the rule does not need are empty.
    8-bit moments are `Codes`, whose rows follow the weight's memory.
    """

    rule: Rule
    weights: list[torch.Tensor] = dataclasses.field(default_factory=list)
    grads: list[torch.Tensor] = dataclasses.field(default_factory=list)
    first_moments: list[torch.Tensor] = dataclasses.field(default_factory=list)
    second_moments: list[torch.Tensor] = dataclasses.field(default_factory=list)
    steps: list[torch.Tensor] = dataclasses.field(default_factory=list)
    """The count of each weight's steps: for Adam, and for the rounding of a half weight."""
    groups: list[int] = dataclasses.field(default_factory=list)
    """Each weight's index in the list of `Settings`."""
    scales: list[torch.Tensor] = dataclasses.field(default_factory=list)
    is_updated: bool = False

    @property
    def columns(self) -> tuple[list[torch.Tensor], ...]:
        """In the order of the kernels' table."""
        return self.weights, self.grads, self.first_moments, self.second_moments, self.steps, self.scales

    @property
    def device(self) -> torch.device:
        return self.weights[0].device

    @property
    def variant(self) -> tuple[Rule, torch.dtype, torch.dtype]:
        return self.rule, self.weights[0].dtype, self.grads[0].dtype


class Kernels(Protocol):
    """One implementation of the step. No call reads a value from the device.

    `total` is the float64 sum of the squares of all gradients. It is finite exactly if they all are, so this one
    number carries both the norm and the decision to skip.
    """

    def seed(self, gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """The fp32 gradient that starts a scaled backward."""

    def unscale(self, batch: Gradients, factor: torch.Tensor) -> torch.Tensor:
        """Apply the factor, and return each result's sum of squares in float64."""

    def update(self, batch: Weights, settings: list[Settings], total: torch.Tensor) -> None:
        """Clip, apply the rule in fp32, and round a half weight stochastically; nothing if `total` is not finite."""

    def update_scale(self, scale: torch.Tensor, total: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
        """The next state of the loss scale."""


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor fills one run of memory, in any order of its dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def same_layout(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the same element lies at the same offset in both."""
    if one.shape != other.shape:
        return False
    if one.is_contiguous() and other.is_contiguous():
        return True
    return all(a == b or size < 2 for a, b, size in zip(one.stride(), other.stride(), one.shape, strict=True))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The permutation of its dimensions that makes a dense tensor contiguous."""
    dims = list(range(tensor.ndim))
    return dims if tensor.is_contiguous() else sorted(dims, key=tensor.stride().__getitem__, reverse=True)
