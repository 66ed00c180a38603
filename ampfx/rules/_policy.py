"""A policy is all that decides dtypes at one point of a model."""

from __future__ import annotations

import dataclasses
import functools
import threading

import torch


@dataclasses.dataclass(frozen=True)
class Policy:
    """The options that decide dtypes at one point of a model. Each module and each fp32 region has one."""

    half: torch.dtype
    """The half type; fp32 where there is none, as at O0."""
    everything_half: bool = False
    batchnorm_fp32: bool = True
    allow: frozenset[str] = frozenset()
    deny: frozenset[str] = frozenset()
    fp32_reason: str | None = None
    """Set inside a region that runs in fp32, to the reason for it."""
    disabled: frozenset[str] = frozenset()
    """The passes that the user turned off."""
    eager: bool = False
    """Graphs are captured and run as they are, so they may call our kernels. A compiler brings its own."""
    compiled: bool = False
    """Graphs go to a compiler, which chooses layouts itself and gives no second derivatives."""
    lazy_logits: bool = False
    skip_padding: bool = False
    activation_memory: float = 1.0
    fp8: str | None = None
    """The name of the recipe."""
    narrows_weights: bool = False
    """An fp32 weight does not widen a half activation, and an embedding gives half."""

    def allows(self, rewrite: str) -> bool:
        """Whether a pass that is there for speed may act. Code that is to run in fp32 stays exactly as it is."""
        return self.fp32_reason is None and rewrite not in self.disabled


# Dynamo guards on an integer cheaply, and can write one into a graph. Equal policies share a key, and so share graphs.
_POLICIES: list[Policy] = []
_KEYS: dict[Policy, int] = {}
_LOCK = threading.Lock()

policy_of = _POLICIES.__getitem__


def key_of(policy: Policy) -> int:
    with _LOCK:
        if policy not in _KEYS:
            _KEYS[policy] = len(_POLICIES)
            _POLICIES.append(policy)
        return _KEYS[policy]


@functools.cache
def fp32_key(key: int, reason: str) -> int:
    """The key of a region that runs in fp32. An outer region keeps its reason."""
    policy = policy_of(key)
    return key if policy.fp32_reason else key_of(dataclasses.replace(policy, fp32_reason=reason))


@functools.cache
def compiled_key(key: int) -> int:
    """The key of the same policy under the user's own `torch.compile`."""
    return key_of(dataclasses.replace(policy_of(key), eager=False, compiled=True))
