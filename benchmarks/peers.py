"""The variants of `ampfx bench`, and further peers that know transformers' models."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

from ampfx.tuning import _variants

TUNED = "autocast-tuned"
PEERS = {
    TUNED: "autocast-compiled",
    "liger": "autocast",
    "torchao-tensorwise": "autocast-compiled",
    "torchao-rowwise": "autocast-compiled",
}
"""Each with the variant that it changes. The tuned one has a padded vocabulary, and builds no mask without padding."""


def make(name: str, model: nn.Module, loss: _variants.Loss, device: str, dtype: torch.dtype) -> _variants.Variant:
    """Liger's layers patch transformers, so run that variant alone."""
    loss = _without_traced_masks(model, loss) if name == TUNED else loss
    variant = _variants.make(PEERS.get(name, name), model.train(), loss, device, dtype)
    if name == TUNED and getattr(model, "get_output_embeddings", lambda: None)() and model.config.vocab_size % 64:
        variant.model.resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False)
        variant = _variants.make(PEERS[name], variant.model, loss, device, dtype)
    if name.startswith("torchao"):
        from torchao import float8

        config, head = float8.Float8LinearConfig.from_recipe_name(name.partition("-")[2]), variant.model.lm_head
        float8.convert_to_float8_training(
            variant.model, config=config, module_filter_fn=lambda each, _: each is not head
        )
    if name == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(variant.model)
    return variant


def _without_traced_masks(model: nn.Module, loss: _variants.Loss) -> _variants.Loss:
    def only_for_padding(create: Callable[..., Any]) -> Callable[..., Any]:
        return lambda **options: None if options["attention_mask"] is None else create(**options)

    patches = [
        mock.patch.object(owner, name, only_for_padding(getattr(owner, name)))
        for owner in {sys.modules[type(module).__module__] for module in model.modules()}
        for name in ("create_causal_mask", "create_bidirectional_mask")
        if hasattr(owner, name)
    ]

    def patched(model: nn.Module) -> torch.Tensor:
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            return loss(model)

    return patched
