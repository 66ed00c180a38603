import pytest
import torch
from kit import BF16, F16

from ampfx.kernels.layers._embedding import embedding_with_fp32_gradient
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


@pytest.mark.parametrize("rows", [8, 20_000])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 1}, {"padding_idx": -1}, {"max_norm": 0.5}, {"scale_grad_by_freq": True}], ids=str
)
def test_an_embeddings_repeated_rows_are_summed_in_fp32(rows, options):
    ids = torch.tensor([0, 1, rows - 1]).repeat(1000, 1)
    table = torch.randn(rows, 4).bfloat16().requires_grad_()
    wide = table.detach().float().requires_grad_()
    got, want = embedding_with_fp32_gradient(ids, table, **options), torch.nn.functional.embedding(ids, wide, **options)
    (got * 0.375).sum().backward()
    (want * 0.375).sum().backward()
    torch.testing.assert_close(got, want.bfloat16())
    torch.testing.assert_close(table.grad, wide.grad.bfloat16())
