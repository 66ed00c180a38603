"""The step on a GPU: its waits, its launches, its fallback, and what it refuses."""

import copy

import pytest
import torch
import torch.distributed as dist
from kit import HALF_WEIGHTS, MODES, Fp32Scaler, error, every_mode, mixed, mlp, over, step, weights
from torch import nn
from watching import null_gpu_only, two_gpus, waits_in

import ampfx
from ampfx import amp
from ampfx.inspection.explain import _step
from ampfx.kernels.step import _foreach, _select, _table
from ampfx.optim import _step_passes
from ampfx.optim._ranks import total_over_ranks

pytestmark = pytest.mark.cuda


def trains_as_on_the_cpu(mode, place=nn.Module.cuda):
    """Gives the model, and a function that takes one more step."""
    plain, x = mlp(), torch.randn(8, 8)
    before, (model, scaler), on_device = weights(plain), mixed(place(copy.deepcopy(plain)), mode), x.cuda()
    theirs, ours = (torch.optim.AdamW(each.parameters(), 1e-4, eps=1e-2) for each in (plain, model))
    for _ in range(3):
        step(plain, Fp32Scaler(), theirs, x, max_grad_norm=0.1)
        step(model, scaler, ours, on_device, max_grad_norm=0.1)
    assert error(weights(copy.deepcopy(model).cpu()) - before, weights(plain) - before) < 0.03
    return model, lambda: step(model, scaler, ours, on_device, max_grad_norm=0.1)


def implementations(model):
    return {kernel.implementation for kernel in ampfx.explain(model, torch.ones(8).cuda()).kernels}


@every_mode
def test_it_trains_through_triton_and_never_waits(mode):
    model, one_more = trains_as_on_the_cpu(mode)
    assert waits_in(one_more) == 0
    assert implementations(model) == {"Triton"}


@over(HALF_WEIGHTS)
@pytest.mark.filterwarnings("ignore:ampfx. the Triton kernel for .* The slower foreach kernel")
@pytest.mark.parametrize("has_triton", [True, False])
def test_half_weights_are_rounded_as_on_the_cpu_and_never_wait(has_triton, mode, triton_is, monkeypatch):
    if not has_triton:
        triton_is("missing")
        monkeypatch.setattr(_foreach, "CHUNK", 150)
    plain, found = mlp(), []
    for device in ("cpu", "cuda"):
        model, scaler = mixed(copy.deepcopy(plain).to(device), mode)
        before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 2.0**-14)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        scaler.step(optimizer)
        found.append((weights(model) - before).cpu())
    assert found[0].any()
    assert torch.equal(*found)
    assert waits_in(lambda: scaler.step(optimizer)) == 0


@two_gpus
@over(MODES[2:])
def test_a_model_on_two_devices(mode):
    def place(model):
        model[0].cuda(0), model[2].cuda(1)
        model[2].register_forward_pre_hook(lambda module, args: args[0].to(module.weight.device))
        return model

    trains_as_on_the_cpu(mode, place)


@pytest.fixture
def triton_is(monkeypatch):
    def replace(how):
        if how == "missing":
            monkeypatch.setitem(_select._FAST, "cuda", ("Triton", "no_such_module", "Install it."))
        else:  # As without a C compiler, which Triton needs for its launcher.
            monkeypatch.setattr("ampfx.kernels.step._triton.launch", lambda *args, **options: 1 / 0)
        chosen = _select.kernels_for.__wrapped__(torch.device("cuda", 0))
        for module in (_step_passes, _step):
            monkeypatch.setattr(module, "kernels_for", lambda device: chosen)
        _step_passes.compiled.cache_clear()

    yield replace
    _step_passes.compiled.cache_clear()


@every_mode
@pytest.mark.filterwarnings("ignore:ampfx. the Triton kernel for .* The slower foreach kernel")
@pytest.mark.parametrize("how", ["missing", "broken"])
def test_without_triton_it_trains_through_foreach_ops_and_never_waits(how, mode, triton_is, monkeypatch):
    triton_is(how)
    monkeypatch.setattr(_foreach, "CHUNK", 150)
    model, one_more = trains_as_on_the_cpu(mode)
    assert waits_in(one_more) == 0
    assert implementations(model) == {"foreach"}


@null_gpu_only
@over(MODES[1:])
def test_without_triton_a_tensor_costs_less_than_one_launch(mode, triton_is):
    from null_gpu.counters import counted

    def launches(tensors):
        model, scaler = mixed(nn.ParameterList(torch.randn(8) for _ in range(tensors)).cuda(), mode)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            for param in model.parameters():
                param.grad = torch.ones_like(param)
            with counted() as counts:
                scaler.step(optimizer, max_grad_norm=1.0)
        return len(counts.launches)

    triton_is("missing")
    assert launches(202) - launches(2) < 40


def test_a_check_that_runs_out_of_memory_is_made_again(monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError("out of memory")

    kernels, one = _select.kernels_for.__wrapped__(torch.device("cuda", 0)), torch.ones(3).cuda()
    with monkeypatch.context() as patch:
        patch.setattr("ampfx.kernels.step._samples._inputs", full)
        with pytest.raises(torch.OutOfMemoryError):
            kernels.seed(one, one)
    assert kernels.seed(one, one * 2).tolist() == [2, 2, 2]
    assert not kernels.first_use.replaced


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_apexs_scale_loss_waits_once_a_step(level, request):
    request.addfinalizer(amp._amp_state.__init__)
    model, x = mlp().cuda(), torch.randn(4, 8).cuda() / 100
    optimizers = [torch.optim.SGD(model[at].parameters(), 0.1) for at in (0, 2)]
    model, optimizers = amp.initialize(model, optimizers, opt_level=level, verbosity=0)

    def train():
        model.zero_grad()
        with amp.scale_loss(model(x).square().mean(), optimizers) as scaled:
            scaled.backward()
        for optimizer in optimizers:
            optimizer.step()

    train()
    before = weights(model)
    assert waits_in(train) == 1
    assert not torch.equal(weights(model), before)


def test_a_total_on_the_host_is_reduced_on_the_device_that_the_group_serves(monkeypatch):
    """FSDP2's CPU offload leaves the gradients on the host, and NCCL takes only CUDA tensors."""

    def over_two_equal_ranks(tensor, group):
        assert tensor.is_cuda
        tensor *= 2

    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "all_reduce", over_two_equal_ranks)
    owners = [torch.ones(1), torch.ones(1)]
    total = total_over_ranks(torch.tensor([1.0, 2.0], dtype=torch.float64), None, owners, owners, object())
    assert (total.device.type, total.item()) == ("cpu", 3)


def test_a_step_reads_no_table_that_another_stream_is_still_uploading(monkeypatch):
    uploads, upload = {}, _table.upload

    def noting_stream(*args):
        uploads[table := upload(*args)] = torch.cuda.current_stream()
        return table

    def checked(*args, make=_table._table):
        table = make(*args)
        assert uploads[table.cells] == uploads[table.owners] == torch.cuda.current_stream()
        return table

    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for sizes in ([3], [6007, 11]):  # The first has the kernels checked.
                params = [torch.nn.Parameter(torch.zeros(size, device="cuda")) for size in sizes]
                for param in params:
                    param.grad = torch.ones_like(param)
                ampfx.Scaler(init_scale=1, dynamic=False).step(torch.optim.SGD(params, 1.0))
                monkeypatch.setattr(_table, "upload", noting_stream)
                monkeypatch.setattr(_table, "_table", checked)
            monkeypatch.undo()
            assert torch.cat(params).eq(-1).all()
