"""Two gloo ranks on loopback, against one process that sees both ranks' batches."""

import contextlib
import copy
import datetime
import os
import sys
import traceback
import warnings

import pytest
import test_skip_padding as padding
import torch
import torch.distributed as dist
from kit import BF16, F16, Net, error, flat, grads, level_options, weights
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: N817

import ampfx

pytestmark = pytest.mark.skipif(not dist.is_available() or sys.platform != "linux", reason="needs gloo on Linux")
INF = float("inf")
LEVELS = [("O0", BF16), ("O1", BF16), ("O1", F16), ("O2", BF16), ("O2", F16), ("half", F16), ("O3", BF16)]
CASES = {}


def case(*settings):
    def register(function):
        for setting in settings or [()]:
            CASES["-".join([function.__name__, *map(str, setting)]).replace("torch.", "")] = function, setting

    return register


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 15), nn.GELU(), nn.Linear(15, 3))


def prepared(model, level, dtype, **options):
    scaler = ampfx.Scaler(init_scale=64, growth_interval=2, **options) if dtype is F16 else None
    return ampfx.transform(model, **level_options(level), dtype=dtype, scaler=scaler)


def batch(*numbers):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(hash(numbers) % 2**31))


def assert_same_on_all_ranks(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    torch.testing.assert_close(values[0], values[1], rtol=0, atol=0, equal_nan=True)


def train(model, scaler, optimizer, ranks, pause, style="backward"):
    """Four steps of three batches each. The second overflows on rank 1 alone."""
    history = []
    for number in range(4):
        optimizer.zero_grad()
        for part in range(3):
            with pause(part < 2):
                poison = INF if number == 1 and part == 0 else 1
                loss = sum(
                    model(batch(number, part, rank)).square().mean() * (poison if rank else 1) for rank in ranks
                ) / len(ranks)
                scaler.backward(loss) if style == "backward" else scaler.scale(loss).backward()
        result = scaler.step(optimizer, max_grad_norm=0.2)
        history.append((result.skipped, scaler.get_scale(), 0.0 if result.skipped else result.grad_norm))
    return history


def assert_like_one_process(history, change, level, dtype, make):
    model, scaler = prepared(build(), level, dtype)
    before = weights(model)
    want = train(model, scaler, make(model.parameters()), [0, 1], lambda paused: contextlib.nullcontext())
    assert [entry[:2] for entry in history] == [entry[:2] for entry in want]
    assert [entry[0] for entry in history] == [False, True, False, False]
    assert [entry[2] for entry in history] == pytest.approx([entry[2] for entry in want], rel=0.01)
    assert error(change, weights(model) - before) < (0.1 if level == "O3" or (level, dtype) == ("half", BF16) else 0.02)
    assert_same_on_all_ranks((history, change))


def sgd(params):
    return torch.optim.SGD(params, 0.5, momentum=0.5)


def adadelta(params):
    return torch.optim.Adadelta(params, 1.0, eps=1e-2)


@case(
    *[(*mode, "no_sync", "backward", "sgd") for mode in LEVELS],
    *[
        (level, dtype, *how)
        for level, dtype in (("O2", BF16), ("half", BF16), ("half", F16))
        for how in (("sync", "backward", "adadelta"), ("no_sync", "scale", "sgd"), ("bucket_view", "backward", "sgd"))
    ],
    ("O1", F16, "bucket_view", "scale", "adadelta"),
)
def ddp(rank, level, dtype, how, style, optimizer):
    model, scaler = prepared(build(seed=rank), level, dtype)
    before, make = weights(prepared(build(), level, dtype)[0]), globals()[optimizer]
    wrapper = DDP(model, gradient_as_bucket_view=how == "bucket_view")

    def pause(paused):
        return wrapper.no_sync() if paused and how != "sync" else contextlib.nullcontext()

    history = train(wrapper, scaler, make(model.parameters()), [rank], pause, style)
    assert_like_one_process(history, weights(model) - before, level, dtype, make)


@case(("O2", F16), ("half", F16), ("half", BF16))
def ddp_with_unused_weights(rank, level, dtype):
    torch.manual_seed(0)
    plain = Net(lambda m, x, which: m.layers[which](x).sum(), layers=nn.ModuleList(nn.Linear(8, 1) for _ in range(4)))
    model, scaler = prepared(copy.deepcopy(plain), level, dtype)
    wrapper = DDP(model, find_unused_parameters=True)
    with wrapper.no_sync():
        scaler.backward(wrapper(batch(rank), rank))
    scaler.backward(wrapper(batch(rank), 2 * rank))
    (sum(plain(batch(each), which) for each in (0, 1) for which in (each, 2 * each)) / 2).backward()
    assert error(grads(model), grads(plain)) < 0.01
    assert_same_on_all_ranks(grads(model))


@case()
def ddp_with_plain_backward_and_step_in_bf16(rank):
    model, scaler = prepared(build(), "half", BF16)
    wrapper, optimizer, before = DDP(model), torch.optim.RMSprop(model.parameters(), 1e-5), weights(model)
    scaler.attach(optimizer)
    torch.manual_seed(rank)
    for number in range(3):
        optimizer.zero_grad()
        for part in range(6):
            wrapper(batch(number, part, rank)).square().mean().backward()
        optimizer.step()
    assert (weights(model) != before).any()
    with pytest.warns(UserWarning, match="summed in half"):
        sum(wrapper(batch(rank)).sum() for _ in range(33)).backward()
    assert_same_on_all_ranks(weights(model))


@case(("wrapper",), ("inner",))
def o2_after_ddp_has_wrapped_the_model(rank, which):
    wrapper = DDP(build())
    _, scaler = prepared(wrapper if which == "wrapper" else wrapper.module, "O2", F16)
    scaler.backward(wrapper(batch(rank)).sum())
    assert_same_on_all_ranks(grads(wrapper))
    assert ampfx.explain(wrapper, batch(rank)).rows[0].dtype == "fp16"


@case(("beside ddp",), ("process_group",))
def an_overflow_that_only_one_rank_has(rank, how):
    model, scaler = prepared(build(), "O2", F16, process_group=dist.group.WORLD if how == "process_group" else None)
    wrapper, own = DDP(model) if how == "beside ddp" else model, nn.Parameter(torch.ones(()))
    scaler.backward(wrapper(batch()).sum() + own * (INF if rank else 1))
    assert scaler.step(sgd([*model.parameters(), own])).skipped
    assert scaler.get_scale() == 32


def sharded(model, dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (next(model.children()), model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, dtype and torch.float32))
    return model


def whole(model):
    return torch.cat([value.full_tensor().flatten().double() for value in model.state_dict().values()])


def adam(params):
    return torch.optim.AdamW(params, 0.01, eps=1e-2)


@case(
    (BF16, "before", "no_sync", "backward", "adam"), (F16, "after", "no_sync", "backward", "sgd"),
    (F16, "before", "sync", "scale", "adadelta"), (F16, "policy", "sync", "backward", "adam"),
    (F16, "policy", "no_sync", "backward", "sgd"), (BF16, "policy", "no_sync", "backward", "sgd"),
)  # fmt: skip
def fsdp(rank, dtype, when, how, style, optimizer):
    model, make = sharded(build()) if when == "after" else build(), globals()[optimizer]
    model, scaler = prepared(model, "O2", dtype)
    if when != "after":
        sharded(model, dtype if when == "policy" else None)

    def pause(paused):
        model.set_requires_gradient_sync(not paused or how == "sync")
        return contextlib.nullcontext()

    history = train(model, scaler, make(model.parameters()), [rank], pause, style)
    assert_like_one_process(history, whole(model) - weights(build()), "O2", dtype, make)


@case(("before",), ("after",))
def fsdp_keeps_a_frozen_constant_exact(rank, when):
    offset = nn.Parameter(torch.full((15,), 1000.3), requires_grad=False)
    plain = nn.Sequential(
        Net(lambda m, x: m.a(x) + m.offset - 1000, a=nn.Linear(8, 15), offset=offset), nn.Linear(15, 3)
    )
    model = copy.deepcopy(plain)
    model = sharded(prepared(model, "O2", BF16)[0]) if when == "before" else prepared(sharded(model), "O2", BF16)[0]
    for _ in range(2):
        (out := model(batch())).sum().backward()
        assert error(out, plain(batch())) < 0.02


@case()
def zero_redundancy_takes_a_model_with_batchnorm(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, scaler = prepared(nn.Sequential(build(), nn.BatchNorm1d(3)), "O2", BF16)
    wrapper, optimizer = DDP(model), ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5)
    scaler.backward(wrapper(batch(rank))[0].sum())
    want = flat(model.parameters()) - 0.5 * grads(model)
    scaler.step(optimizer)
    assert error(flat(model.parameters()), want) < 1e-6


@case()
def apexs_ddp_shares_weights_and_leaves_buffers(rank):
    model = nn.Sequential(build(seed=rank), nn.BatchNorm1d(3).eval())
    model[1].running_mean.fill_(rank)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        wrapped = ampfx.parallel.DistributedDataParallel(model)  # Backward needs it alive.
        wrapped(batch()).sum().backward()
    assert torch.equal(weights(model[0]), weights(build()))
    assert model[1].running_mean.eq(rank).all()


@case(("O2", BF16, "adam"), ("half", F16, "sgd"), ("O1", F16, "adam"))
def zero_redundancy(rank, level, dtype, name):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make(params):
        kind = type(local := globals()[name]([torch.zeros(1)]))
        options = {key: local.defaults[key] for key in ("lr", "eps", "momentum") if key in local.defaults}
        return ZeroRedundancyOptimizer(params, kind, **options)

    model, scaler = prepared(build(), level, dtype)
    before, wrapper, optimizer = weights(model), DDP(model), make(model.parameters())
    history = train(wrapper, scaler, optimizer, [rank], lambda paused: contextlib.nullcontext())
    assert_like_one_process(history, weights(model) - before, level, dtype, globals()[name])
    if level == "half":
        params = prepared(build(), level, dtype)[0][0].parameters()
        with pytest.raises(ampfx.AmpfxError, match="buckets"):
            scaler.step(ZeroRedundancyOptimizer(params, torch.optim.SGD, parameters_as_bucket_view=True))
    optimizer.consolidate_state_dict()
    saved = [optimizer.state_dict() if rank == 0 else None]
    dist.broadcast_object_list(saved)
    scaler.attach(resumed := make(model.parameters()))
    resumed.load_state_dict(saved[0])
    torch.testing.assert_close(
        resumed.optim.state_dict()["state"], optimizer.optim.state_dict()["state"], rtol=0, atol=0
    )


@case((False,), (True,))
def apexs_ddp_with_a_layer_that_forward_does_not_call(rank, is_used_later):
    plain = build()
    plain[0].head = nn.Linear(3, 1)
    model = copy.deepcopy(plain)
    wrapper = ampfx.parallel.DistributedDataParallel(model, delay_allreduce=is_used_later)
    for net, call, ranks in ((model, wrapper, [rank]), (plain, plain, [0, 1])):
        for each in 2 * ranks:
            out = call(batch(each))
            ((net[0].head(out) if is_used_later else out).square().sum() / len(ranks)).backward()
    assert error(grads(model), grads(plain)) < 1e-6
    assert (model[0].head.weight.grad is not None) is is_used_later


def wide():
    """Its 67 rows are shared out unevenly."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 523), nn.GELU(), nn.Linear(523, 67))


@case(("ddp", "O2", BF16), ("ddp", "half", F16), ("fsdp", "O2", F16))
def adamw_8bit(rank, wrapper, level, dtype):
    from torch.distributed.checkpoint import state_dict as checkpoints

    def start():
        model, scaler = prepared(wide(), level, dtype)
        model = DDP(model) if wrapper == "ddp" else sharded(model)
        return model, scaler, ampfx.optimizers.AdamW8bit(model.parameters(), 0.01, eps=1e-4)

    def run(model, scaler, optimizer, ranks):
        train(model, scaler, optimizer, ranks, lambda paused: contextlib.nullcontext())
        return whole(model) if hasattr(model, "unshard") else weights(model)

    first, alone = start(), prepared(wide(), level, dtype)
    got, want = run(*first, [rank]), run(*alone, torch.optim.AdamW(alone[0].parameters(), 0.01, eps=1e-4), [0, 1])
    assert error(got - weights(wide()), want - weights(wide())) < 0.03
    assert_same_on_all_ranks(got)
    assert sum("code_scales" in state for state in first[2].state.values()) == 2

    gathered = checkpoints.StateDictOptions(full_state_dict=True)
    for options in (None, gathered):
        states, resumed = checkpoints.get_state_dict(first[0], first[2], options=options), start()
        given = dict(zip(("model_state_dict", "optim_state_dict"), copy.deepcopy(states), strict=True))
        checkpoints.set_state_dict(resumed[0], resumed[2], options=options, **given)
        resumed[1].load_state_dict(first[1].state_dict())
        assert torch.equal(run(*resumed, [rank]), run(*first, [rank]))
    back = torch.optim.AdamW(first[0].parameters())
    first[1].attach(back)
    back.load_state_dict(first[2].adamw_state_dict())
    first[2].load_state_dict(back.state_dict())
    assert run(*first, [rank]).isfinite().all()


@case(("ddp", "O2"), ("unused", "O1"), ("fsdp", "O2"))
def lazy_logits_and_recomputation(rank, wrapper, level):
    def forward(m, x):
        logits = m.layers(x)
        return nn.functional.cross_entropy(logits, torch.arange(8)), logits

    plain = Net(forward, layers=wide())
    model, scaler = ampfx.transform(copy.deepcopy(plain), level, dtype=BF16, lazy_logits=True, activation_memory=0.9)
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        wrapped = fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    else:
        wrapped = DDP(model, find_unused_parameters=wrapper == "unused")
    loss, logits = wrapped(batch(rank))
    scaler.backward(loss)
    (sum(plain(batch(each))[0] for each in (0, 1)) / 2).backward()
    found = [each.grad.full_tensor() if wrapper == "fsdp" else each.grad for each in model.parameters()]
    assert error(flat(found), grads(plain)) < 0.02
    scaler.step(torch.optim.SGD(model.parameters(), 10.0))
    assert logits._numbers.compute is not None
    assert error(logits, plain(batch(rank))[1]) < 0.02


@case(("ddp",), ("compiled ddp",), ("fsdp",))
def ranks_skip_their_own_padding(rank, wrapper):
    """In the second step one rank has none, and so runs the padded graph."""
    torch.manual_seed(0)
    plain = padding.Model()
    del plain.convolution, plain.batch_norm
    model, scaler = ampfx.transform(copy.deepcopy(plain), "O2", dtype=BF16, skip_padding=True)
    wrapped = sharded(model) if wrapper == "fsdp" else DDP(model, bucket_cap_mb=1 if "compiled" in wrapper else 0.01)
    wrapped = torch.compile(wrapped, backend="aot_eager") if "compiled" in wrapper else wrapped
    for lengths in [[(12, 3, 7), (2, 2, 5)], [(12, 12, 12), (4, 1, 9)]]:
        batches = list(map(padding.batch, lengths))
        scaler.backward(wrapped(*batches[rank]))
        (sum(plain(*each) for each in batches) / 2).backward()
        found = [each.grad.full_tensor() if wrapper == "fsdp" else each.grad for each in model.parameters()]
        assert error(flat(found), grads(plain)) < 0.02
    if wrapper != "fsdp":
        assert max(padding.rows_of_mlps(lambda: wrapped(*padding.batch((4, 1, 9))))) == 14


@case(("ddp", "O2", "rowwise"), ("compiled ddp", "O1", "tensorwise"), ("fsdp", "O1", "tensorwise"))
def fp8_gives_the_mean_of_each_ranks_gradients(rank, wrapper, level, recipe):
    def in_fp8():
        torch.manual_seed(0)
        blocks = [
            Net(lambda m, x: x + m.a(x).relu() * m.b(x), a=nn.Linear(1024, 1024), b=nn.Linear(1024, 1024))
            for _ in range(2)
        ]
        return ampfx.transform(nn.Sequential(*blocks, nn.Linear(1024, 2)), level, dtype=BF16, fp8=recipe)

    warnings.filterwarnings("ignore", "ampfx: (FP8 is emulated|this model is not compiled)")
    (alone, own), (model, scaler), inputs = in_fp8(), in_fp8(), [batch(each).repeat(1, 128) for each in (0, 1)]
    wrapped = sharded(model) if wrapper == "fsdp" else DDP(model, bucket_cap_mb=3)
    wrapped = torch.compile(wrapped, backend="aot_eager") if "compiled" in wrapper else wrapped
    scaler.backward(wrapped(inputs[rank]).square().mean())
    for x in inputs:
        own.backward(alone(x).square().mean() / 2)
    found = [each.grad.full_tensor() if wrapper == "fsdp" else each.grad for each in model.parameters()]
    assert error(flat(found), grads(alone)) < 0.01
    assert sum(row.dtype == "fp8" for row in ampfx.explain(alone, inputs[0]).rows) == 4


@case(("sgd",), ("adadelta",))
def fsdp_when_one_shard_overflows(rank, optimizer):
    model, scaler = prepared(sharded(build()), "O1", F16)
    scaler.backward(model(batch(rank)).sum())
    if rank:
        model[0].weight.grad.to_local()[0, 0] = INF
    assert scaler.step(globals()[optimizer](model.parameters())).skipped
    assert torch.equal(whole(model), weights(build()))
    assert scaler.get_scale() == 32


@case(("half",), ("O3",))
def what_cannot_be_right_is_refused(rank, level):
    wrapper, options = DDP(build()), level_options(level)
    with pytest.raises(ampfx.AmpfxError, match="Call transform first, and then wrap"):
        ampfx.transform(wrapper, **options)
    assert torch.equal(weights(wrapper), weights(build()))
    for part in (lambda wrapper: wrapper.module, lambda wrapper: wrapper.module[0]):
        ampfx.transform(part(wrapper := DDP(build())), **options)
        with pytest.raises(ampfx.AmpfxError, match="Call transform first, and then wrap"):
            wrapper(batch(rank))
    wrapper = DDP(ampfx.transform(build(), **options)[0])
    wrapper(batch(rank)).sum().backward()
    for model in (wrapper, wrapper.module):
        with pytest.raises(ampfx.AmpfxError, match="deepcopy"):
            ampfx.restore(model)
    assert ampfx.restore(copy.deepcopy(wrapper.module))[0].weight.dtype is torch.float32
    with pytest.raises(ampfx.AmpfxError, match='Use "O2"'):
        ampfx.transform(sharded(build()), **options)
    with pytest.raises(ampfx.AmpfxError, match='Use "O2"'):
        sharded(ampfx.transform(build(), **options)[0])(batch(rank))


@case()
def gradients_are_still_averaged_after_fp32_weights(rank):
    model, scaler = prepared(build(), "half", BF16)
    wrapper = DDP(model)
    with ampfx.fp32_weights(model), torch.no_grad():
        model[0].weight.mul_(0.999)
    scaler.backward(wrapper(batch(rank)).sum())
    assert_same_on_all_ranks((weights(model), grads(model)))


def run_all(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    results = {}
    for number, (name, (function, setting)) in enumerate(CASES.items()):
        # A group for each case, so that one that fails on one rank does not spoil the rest.
        store = f"file://{folder}/store-{number}"
        dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), world_size=2, rank=rank)
        try:
            function(rank, *setting)
            results[name] = "passed"
        except BaseException:
            results[name] = traceback.format_exc()
        dist.destroy_process_group()
    torch.save(results, folder / f"rank-{rank}.pt")


@pytest.mark.slow
@pytest.mark.processes
def test_two_ranks(tmp_path, subtests):
    torch.multiprocessing.spawn(run_all, (tmp_path,), nprocs=2)
    results = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1)]
    for name in CASES:
        with subtests.test(name):
            assert [result[name] for result in results] == ["passed"] * 2, "\n".join(result[name] for result in results)
