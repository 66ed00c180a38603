"""At O2 an fp32 weight does not widen the half activations that it meets."""

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, F32, Net, both_ways, model_matches, over
from torch import nn
from watching import assert_matches, events_of, on_gpu

import ampfx

pytestmark = pytest.mark.each_device
IDS = torch.arange(12).view(2, 6)

STAY_HALF = {
    "embedding": lambda m, h: m.table(IDS),
    "positions": lambda m, h: h + m.table.weight[None, :6],
    "indexed": lambda m, h: h + m.table.weight[IDS],
    "layer scale": lambda m, h: h + m.gain * h,
    "offset gain": lambda m, h: h * (1 + m.gain),
    "expanded token": lambda m, h: torch.cat([m.gain.expand(2, 1, -1), h], 1),
    "repeated token": lambda m, h: torch.cat([m.gain.repeat(2, 1, 1), h], 1),
    "prelu": lambda m, h: F.prelu(h, m.gain[:6]),
}
WIDEN = {
    "weights alone": lambda m, h: m.table.weight - m.gain,
    "widened by its author": lambda m, h: h * m.gain.float(),
    "denied": lambda m, h: h * m.gain.exp(),
    "with data": lambda m, h: h + (m.gain + m.data),
    "beyond half": lambda m, h: h * (m.gain + 1e-42),
    "a table of data": lambda m, h: F.embedding(IDS, m.data.expand(12, -1)),
}


def net(forward):
    parts = {"first": nn.Linear(8, 8), "table": nn.Embedding(12, 8), "gain": nn.Parameter(torch.rand(8) + 0.5)}
    model = Net(lambda m, x: forward(m, m.first(x)), **parts)
    model.register_buffer("data", torch.randn(8))
    return model, (torch.randn(2, 6, 8),)


def dtype_of(forward, level="O2", dtype=BF16, **options):
    model, args = net(forward)
    return ampfx.transform(model, level, dtype=dtype, output_dtype=None, **options)[0](*args).dtype


@over([("O2", BF16), ("O2", F16)])
@both_ways
@pytest.mark.parametrize("forward", STAY_HALF.values(), ids=STAY_HALF)
def test_the_activation_stays_half_and_the_gradients_are_right(forward, capture, mode):
    assert dtype_of(forward, *mode, capture=capture) is mode[1]
    model_matches(lambda: net(forward), mode, tolerance=0.02, capture=capture)


@both_ways
@pytest.mark.parametrize("forward", WIDEN.values(), ids=WIDEN)
def test_other_fp32_values_still_widen(forward, capture):
    assert dtype_of(forward, capture=capture) is F32


@both_ways
@pytest.mark.parametrize("name", ["embedding", "layer scale"])
def test_o1_promotes_and_a_compiled_o2_does_not(name, capture):
    assert dtype_of(STAY_HALF[name], "O1", capture=capture) is F32
    assert dtype_of(STAY_HALF[name], backend="aot_eager") is BF16


@both_ways
@pytest.mark.parametrize("name", ["embedding", "positions"])
def test_keep_fp32_holds_wherever_the_weight_is_read_and_for_that_model_alone(name, capture):
    found = [dtype_of(STAY_HALF[name], capture=capture, keep_fp32=kept) for kept in ([], ["table"], [])]
    assert found == [BF16, F32, BF16]


def test_a_table_of_frequencies_is_not_rounded():
    def build():
        model, args = net(lambda m, h: (m.table(IDS) * 3).sin())
        model.table.weight.data *= 300
        return model, args

    model_matches(build, ("O2", BF16), tolerance=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("keep_fp32", [[], ["1"]], ids=["narrowed", "kept"])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_gpus_norm_gets_half_weights_in_place_of_fp32_activations(norm, keep_fp32):
    plain, x = nn.Sequential(nn.Linear(8, 8), norm(8), nn.Linear(8, 8)), torch.randn(6, 8)
    nn.init.uniform_(plain[1].weight, 0.5, 1.5)
    model = on_gpu(plain, "O2", keep_fp32=keep_fp32)
    assert_matches(model, plain, x)
    calls = [
        each for each in events_of(lambda: model(x.cuda())) if each.name() in ("aten::layer_norm", "aten::rms_norm")
    ]
    assert [each.dtypes()[0] for each in calls] == ["float" if keep_fp32 else "c10::BFloat16"]
