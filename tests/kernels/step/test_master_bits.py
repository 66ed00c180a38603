import pytest
import torch
from kit import BF16, F16

from ampfx.kernels.step._master_bits import join
from ampfx.masters._master_weight import halve


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("low", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
@pytest.mark.parametrize("tiny", [False, True], ids=["normal", "with subnormals"])
def test_every_fp32_number_in_range_comes_back_bit_for_bit(dtype, low, tiny):
    values = ((torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16) + low).view(torch.float32)
    values = values[(values.abs() <= torch.finfo(dtype).max) & (tiny | (values.abs() > 1e-37))]
    weight, low_bits = halve(values, dtype, exact=True)
    assert torch.equal(join(weight, low_bits).view(torch.int32), values.view(torch.int32))
    assert ((weight.double() - values).abs() <= (values.to(dtype).double() - values).abs()).all(), "not the nearest"


def test_bf16_needs_only_16_more_bits_and_none_if_it_was_loaded_in_half():
    values = torch.randn(100)
    assert halve(values, BF16, exact=True)[1].dtype is torch.int16
    assert halve(values.bfloat16().float(), BF16, exact=True)[1] is None
