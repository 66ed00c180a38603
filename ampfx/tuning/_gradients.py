"""Compares a variant's gradients with fp32's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from ampfx._dtypes import HALF
from ampfx._errors import is_out_of_memory
from ampfx._hardware import without_tf32
from ampfx._torch.tensors import tree_map
from ampfx.inspection._model_copy import modules_that_drop, switch_off_dropout
from ampfx.inspection.explain._explain import explain_call
from ampfx.model._transform import restore, transform
from ampfx.tuning._variants import Loss, Variant, plain_copy

_MOST_OVERFLOWS = 20  # Each halves fp16's loss scale.


def relative_error(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
    wrong = sum((one.double() - other.double()).square().sum() for one, other in zip(got, want, strict=True))
    return math.sqrt(wrong / sum(other.double().square().sum() for other in want)) if wrong else 0.0


class GradientCheck:
    """Gradients are taken at the first weights and without dropout, whose masks differ between kernels."""

    def __init__(self, model: nn.Module, loss: Loss, device: str) -> None:
        self._weights, self._dropping = model.state_dict(), set[str]()
        self._generators = [torch.default_generator]
        self._generators += [torch.cuda.default_generators[torch.cuda.current_device()]] if device == "cuda" else []
        plain = plain_copy(model)
        if any(param.dtype in HALF for param in plain.parameters()):
            plain.float().register_forward_pre_hook(lambda _, *inputs: tree_map(_widened, inputs), with_kwargs=True)
        with without_tf32():
            self.want = self._of_fp32(plain, loss)
            if any(not torch.equal(each.get_state(), each.manual_seed(0).get_state()) for each in self._generators):
                with torch.autograd.graph.save_on_cpu():
                    rows = explain_call(transform(plain, "O0", capture=False)[0], lambda: loss(plain)).rows
                self._dropping = modules_that_drop(rows)
                self.want = self._of_fp32(restore(plain), loss)

    def _of_fp32(self, plain: nn.Module, loss: Loss) -> list[torch.Tensor]:
        try:
            return self._gradients(plain, lambda: loss(plain).backward())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        with torch.autograd.graph.save_on_cpu():
            return self._gradients(plain, lambda: loss(plain).backward())

    def _gradients(self, model: nn.Module, backward: Callable[[], object]) -> list[torch.Tensor]:
        model.load_state_dict(self._weights)
        model.zero_grad()
        for generator in self._generators:
            generator.manual_seed(0)
        with switch_off_dropout(model, self._dropping):
            backward()
        trained = (param for param in model.parameters() if param.requires_grad)
        grads = [torch.zeros_like(p, device="cpu") if p.grad is None else p.grad.to_dense().cpu() for p in trained]
        model.zero_grad()
        return grads

    def error_of(self, variant: Variant, *, is_scaled: bool) -> float:
        for _ in range(_MOST_OVERFLOWS):
            error = relative_error(self._gradients(variant.model, variant.backward), self.want)
            if math.isfinite(error) or not is_scaled:
                break
            variant.step()
        return error


def _widened(value: object) -> object:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF else value
