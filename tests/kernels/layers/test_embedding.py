import copy

import pytest
import torch
from kit import BF16, INDUCTOR, Net, mixed
from torch import nn

from ampfx.kernels.layers._embedding import embedding_with_fp32_gradient
from ampfx.tuning._measure import transient_bytes


@pytest.mark.each_device
@pytest.mark.parametrize("rows", [8, 20_000])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 1}, {"padding_idx": -1}, {"max_norm": 0.5}, {"scale_grad_by_freq": True}], ids=str
)
def test_an_embeddings_repeated_rows_are_summed_in_fp32(rows, options):
    ids = torch.tensor([0, 1, rows - 1]).repeat(1000, 1)
    table = torch.randn(rows, 4).bfloat16().requires_grad_()
    wide = table.detach().float().requires_grad_()
    got = embedding_with_fp32_gradient(ids, table, **options)
    # With `max_norm`, CUDA's kernel would race on tokens that come again in another row.
    want = torch.nn.functional.embedding(ids.flatten(), wide, **options).view_as(got)
    (got * 0.375).sum().backward()
    (want * 0.375).sum().backward()
    torch.testing.assert_close(got, want.bfloat16())
    torch.testing.assert_close(table.grad, wide.grad.bfloat16())


@pytest.mark.parametrize("backend", [INDUCTOR])
def test_compiled_it_makes_no_fp32_copy_of_a_large_half_table_at_any_length(backend):
    plain = Net(lambda m, ids: m.table(ids).float(), table=nn.Embedding(200_000, 16, padding_idx=1))
    model, scaler = mixed(copy.deepcopy(plain), ("half", BF16))
    compiled = torch.compile(model, backend=backend)
    for repeats in (1000, 700):
        ids = torch.tensor([0, 1, 199_999]).repeat(repeats, 1)
        plain.zero_grad()
        (plain(ids) * 0.375).sum().backward()

        def run(ids=ids):
            scaler.backward((compiled(ids) * 0.375).sum())
            model.zero_grad()

        run()
        assert transient_bytes(run, "cpu") < plain.table.weight.nbytes
        scaler.backward((compiled(ids) * 0.375).sum())
        assert torch.equal(model.table.weight.grad, plain.table.weight.grad.bfloat16())
        model.zero_grad()
