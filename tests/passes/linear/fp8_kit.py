"""What the tests of FP8 share."""

import pytest
import torch
from kit import BF16, grads

import ampfx

WIDTH = 32
each_recipe = pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
quiet = pytest.mark.filterwarnings("ignore:ampfx. (FP8 is emulated|this model is not compiled)")


@pytest.fixture(autouse=True)
def small_layers_qualify(monkeypatch):
    monkeypatch.setattr("ampfx.passes.linear._lower_to_fp8.NARROWEST", WIDTH)


def in_fp8(model, level="O1", recipe=True, dtype=BF16, **options):
    return ampfx.transform(model, level, dtype=dtype, fp8=recipe, **options)[0]


def choices(model, *args, **kwargs):
    """For each module with a product that could be half: "fp8", or why it is not."""
    rows = ampfx.explain(model, args, kwargs).rows
    found = [(row.module, row.dtype if row.dtype == "fp8" else row.reason.partition("not FP8: ")[2]) for row in rows]
    return {module: choice.partition(";")[0] for module, choice in found if choice}


def results(model, *args):
    """The output, and all gradients."""
    model.zero_grad()
    out = model(*args)
    (out * torch.linspace(-1, 2, out.shape[-1])).sum().backward()
    return out.detach(), grads(model)
