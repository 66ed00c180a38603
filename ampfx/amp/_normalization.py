"""`apex.normalization`: torch's norms, with apex's names, arguments and keys. The passes fuse them as any others."""

from __future__ import annotations

import types
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._errors import ArgumentError

__all__ = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
_HOME = "apex.normalization.fused_layer_norm"  # A pickle names them as apex's did.


def fused_layer_norm_affine(
    input: torch.Tensor,
    weight: Any,
    bias: Any,
    normalized_shape: Any,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> torch.Tensor:
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def fused_rms_norm_affine(
    input: torch.Tensor, weight: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> torch.Tensor:
    return F.rms_norm(input, normalized_shape, weight, eps)


FusedLayerNormAffineFunction = types.SimpleNamespace(apply=fused_layer_norm_affine)
FusedRMSNormAffineFunction = types.SimpleNamespace(apply=fused_rms_norm_affine)


class FusedLayerNorm(torch.nn.LayerNorm):
    """`nn.LayerNorm`. `memory_efficient` is accepted and changes nothing."""

    __module__ = _HOME

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


class FusedRMSNorm(torch.nn.RMSNorm):
    """`nn.RMSNorm`, with apex's `eps`."""

    __module__ = _HOME

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


def _check_affine(options: dict[str, Any]) -> None:
    if not options.get("elementwise_affine", True):
        raise ArgumentError("A Mixed norm has weights, but got elementwise_affine=False. Use the plain form.")


class MixedFusedLayerNorm(FusedLayerNorm):
    """A layer norm whose result is in its weights' dtype, whatever its input's."""

    __module__ = _HOME

    def __init__(self, normalized_shape: Any, eps: float = 1e-5, **options: Any) -> None:
        _check_affine(options)
        super().__init__(normalized_shape, eps)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        wide = F.layer_norm(input.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)
        return wide.to(self.weight.dtype)


class MixedFusedRMSNorm(FusedRMSNorm):
    """An RMS norm whose result is in its weight's dtype, whatever its input's."""

    __module__ = _HOME

    def __init__(self, normalized_shape: Any, eps: float = 1e-5, **options: Any) -> None:
        _check_affine(options)
        super().__init__(normalized_shape, eps)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps).to(self.weight.dtype)
