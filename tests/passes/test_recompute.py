"""`activation_memory` keeps a share of the saved activations, and changes no number."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from kit import BF16, F16, F32, INDUCTOR, Net, error, falls_back, flat, grads
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ampfx

pytestmark = pytest.mark.each_device
falls_short = pytest.mark.filterwarnings("ignore:ampfx. activation_memory")


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        h = self.norm(x)
        return x + F.dropout(self.down(F.silu(self.gate(h)) * self.up(h)), 0.2)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(2)]
        self.layers = nn.Sequential(*layers[0], *layers[1][:2])

    def forward(self, x):
        out = self.layers(x)
        out += x
        return out.relu_()


def blocks(depth=4, rows=None):
    # On a CPU, enough rows for ampfx's own kernels and dropout.
    return nn.Sequential(*(Block() for _ in range(depth))), torch.randn(rows or (1024 if is_cpu() else 256), 32)


def is_cpu():
    return torch.empty(0).is_cpu


def cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 1), *(Residual() for _ in range(4))), torch.randn(4, 3, 12, 12)


def saved_bytes(model, *args, **kwargs):
    """Counted as a user would, by hooks around the model."""
    state, storages = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(*args, **kwargs)
    return sum(storage.nbytes() for address, storage in storages.items() if address not in state)


def trained(plain, x, share, mode=("O2", BF16), **options):
    """The model after one backward, its gradients and buffers, and the next random number."""
    scaler = ampfx.Scaler(init_scale=256) if mode[1] is F16 else None
    model = copy.deepcopy(plain)
    _, scaler = ampfx.transform(model, mode[0], dtype=mode[1], scaler=scaler, activation_memory=share, **options)
    torch.manual_seed(1)
    scaler.backward(model(x).square().mean())
    return model, grads(model), flat([*model.buffers(), torch.rand(1)])


def assert_same_in_less_memory(plain, x, share, *args, **options):
    (full, *want), (lean, *got) = (trained(plain, x, each, *args, **options) for each in (1.0, share))
    assert error(got[0], want[0]) < 1e-6
    assert torch.equal(got[1], want[1])
    return saved_bytes(lean, x) / saved_bytes(full, x)


@pytest.mark.parametrize("mode", [("O0", BF16), ("O1", F16), ("O2", BF16)], ids=str)
@pytest.mark.parametrize("build", [blocks, cnn])
def test_half_is_kept_with_the_same_masks_statistics_and_gradients(build, mode):
    assert 0.25 < assert_same_in_less_memory(*build(), 0.5, mode) <= 0.5


@pytest.mark.cpu
def test_blocks_that_share_a_graph_keep_the_share():
    assert assert_same_in_less_memory(*blocks(depth=8, rows=64), 0.3) <= 0.3


@pytest.mark.cpu
def test_the_cheapest_go_first():
    plain, x = blocks()
    work = []
    for share in (1.0, 0.75, 0.3):
        model = trained(plain, x, share)[0]
        loss = model(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        work.append(counter.get_total_flops())
    assert work[0] == work[1] < work[2] < 1.5 * work[0]


@pytest.mark.cpu
def test_a_share_that_is_out_of_reach_is_reported_with_what_was_reached():
    with pytest.warns(UserWarning, match=r"keeps \d+% of its saved") as caught:
        reached = assert_same_in_less_memory(*cnn(), 0.0)
    (message,) = [str(each.message) for each in caught if "keeps" in str(each.message)]
    assert int(message.partition("keeps ")[2].partition("%")[0]) == pytest.approx(100 * reached, abs=2)


@falls_back
@pytest.mark.cpu
def test_activations_outside_a_graph_are_reported():
    model = Net(lambda m, x: m.block(m.rnn(x)[0]), rnn=nn.LSTM(32, 32, 3), block=Block())
    with pytest.warns(UserWarning, match="saved outside a graph"):
        ampfx.transform(model, dtype=BF16, activation_memory=0.2)[0](torch.randn(16, 32))


@falls_short
@falls_back
@pytest.mark.cpu
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_it_works_beside_the_models_own_checkpoints(is_reentrant):
    def forward(m, x):
        return m.layers[2:](checkpoint(m.layers[1], m.layers[0](x), use_reentrant=is_reentrant))

    layers, x = blocks(rows=64)
    assert assert_same_in_less_memory(Net(forward, layers=layers), x, 0.5) < 0.6


@falls_short
@pytest.mark.cpu
def test_state_that_a_forward_reads_and_writes_is_as_without_recomputation():
    layers = [
        (nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), nn.BatchNorm1d(32), nn.GELU()) for _ in range(3)
    ]
    assert assert_same_in_less_memory(nn.Sequential(*sum(layers, ())), torch.randn(256, 32), 0.1, ("O1", BF16)) < 0.7


@pytest.mark.cpu
def test_hooks_run_once_and_two_forwards_and_a_second_derivative_work():
    plain, x = cnn()
    found, calls = [], []
    for share in (1.0, 0.5):
        model = ampfx.transform(copy.deepcopy(plain), dtype=BF16, activation_memory=share)[0]
        model[2].register_forward_hook(lambda *args: calls.append(1))
        loss = model(x).square().mean() + model(-x).mean()
        torch.autograd.grad(loss, model[0].weight, create_graph=True)[0].square().sum().backward()
        found.append(grads(model))
    assert error(*found) < 1e-3
    assert len(calls) == 4


@pytest.mark.cpu
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_compiler_keeps_the_share(backend):
    plain, x = cnn()
    (full, *want), (lean, *got) = (trained(plain, x, share, backend=backend) for share in (1.0, 0.5))
    assert error(got[0], want[0]) < 0.02
    assert error(got[1], want[1]) < 1e-3
    assert saved_bytes(lean, x) < 0.6 * saved_bytes(full, x)


@pytest.mark.cpu
def test_a_transformer_keeps_half_at_any_length():
    config = hf.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=64, n_positions=64, use_cache=False)
    plain = hf.GPT2LMHeadModel(config).train()
    models = [ampfx.transform(copy.deepcopy(plain), "O2", dtype=BF16, activation_memory=share)[0] for share in (1, 0.5)]
    for length in (48, 40, 64):
        x = torch.randint(64, (8, length))
        for model in models:
            torch.manual_seed(0)
            model.zero_grad()
            model(x, labels=x).loss.backward()
        assert error(*map(grads, models)) < 1e-6
    assert saved_bytes(models[1], x, labels=x) < 0.6 * saved_bytes(models[0], x, labels=x)


@pytest.mark.cpu
@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan"), "half", None, True])
def test_a_bad_share_is_refused(share):
    model = Block()
    with pytest.raises(ampfx.AmpfxError, match="from 0 to 1"):
        ampfx.transform(model, "O2", activation_memory=share)
    assert model.up.weight.dtype is F32


@pytest.mark.cpu
def test_it_is_refused_without_graphs():
    with pytest.raises(ampfx.AmpfxError, match="capture=False"):
        ampfx.transform(Block(), activation_memory=0.5, capture=False)


def three_layers(forward):
    model = Net(forward, a=nn.Linear(16, 64), b=nn.Linear(64, 64), c=nn.Linear(64, 4))
    model.register_buffer("center", torch.randn(64))
    return model


def assert_same_gradients(plain, run, shares=(1.0, 0.0), **options):
    """`run` gives a loss. The first share is that of the eager graph to compare with."""
    found = []
    for share, own in zip(shares, ({}, options), strict=True):
        model = ampfx.transform(copy.deepcopy(plain), dtype=BF16, activation_memory=share, **own)[0]
        torch.manual_seed(0)
        run(model).backward()
        found.append(grads(model))
    assert error(*found) < (0.02 if options else 1e-6)


@falls_short
@falls_back
@pytest.mark.cpu
@pytest.mark.parametrize(("backend", "share"), [("eager", 0.0), ("aot_eager", 0.0), ("aot_eager", 1.0)])
@pytest.mark.parametrize("after_a_branch", [False, True])
def test_backward_has_a_buffer_as_the_forward_read_it(backend, share, after_a_branch):
    def forward(m, x):
        hidden = m.a(x)
        out = m.c(F.gelu(m.b(F.gelu(hidden - m.center)))).mean() + F.mse_loss(hidden, m.center[columns].expand(512, 64))
        if not after_a_branch or hidden.isfinite().all():
            m.center.data.lerp_(hidden.detach().float().mean(0) + 3, 0.9)
        return out

    columns = torch.randperm(64)
    assert_same_gradients(three_layers(forward), lambda m: m(torch.randn(512, 16)), (1.0, share), backend=backend)


@falls_short
@pytest.mark.cpu
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("step", [1, 3])
def test_an_input_may_be_refilled_before_backward(backend, step):
    def run(model):
        x, t = torch.randn(512, 16), torch.empty(512 * step)[::step]
        return sum(model(x, t.uniform_(-3, 3)).square().mean() for _ in range(2))

    plain = three_layers(lambda m, x, t: m.c(F.gelu(m.b(F.gelu(m.a(x) + t[:, None])))))
    assert_same_gradients(plain, run, backend=backend)


@falls_short
@pytest.mark.cpu
def test_weights_may_be_frozen_for_the_time_of_a_forward():
    plain, x = three_layers(lambda m, x: m.c(F.gelu(m.b(F.gelu(m.a(x)))))), torch.randn(512, 16, requires_grad=True)
    found = []
    for share in (1.0, 0.0):
        model = ampfx.transform(copy.deepcopy(plain), dtype=BF16, activation_memory=share)[0]
        out = model.requires_grad_(False)(x)
        model.requires_grad_(True)
        found += torch.autograd.grad(out.square().mean(), x)
    assert torch.equal(*found)


@falls_short
@pytest.mark.cpu
def test_recomputation_takes_the_forwards_attention_kernel():
    def attend(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def run(model):
        with sdpa_kernel(SDPBackend.MATH):
            return model(torch.randn(2, 24, 32)).square().mean()

    layers = [Net(attend, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32)) for _ in range(3)]
    assert_same_gradients(nn.Sequential(*layers), run)


@falls_short
@pytest.mark.cpu
@pytest.mark.parametrize("backend", [INDUCTOR])
def test_a_compiler_draws_no_new_masks(backend):
    layers = [each for _ in range(2) for each in (nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Dropout(0.3))]
    model, x = nn.Sequential(*layers), torch.randn(256, 64)
    out = ampfx.transform(model, dtype=BF16, backend=backend, activation_memory=0.0)[0](x)
    (loss := (out * out.detach()).mean()).backward()
    for weight in model.parameters():  # Without biases, this holds for whatever masks the forward drew.
        assert (weight * weight.grad).sum().item() == pytest.approx(loss.item(), rel=0.03)


@pytest.mark.cpu
@pytest.mark.parametrize("backend", [INDUCTOR])
def test_a_compiler_rounds_alike_with_and_without_gradients(backend):
    def forward(m, x):
        x = x + m.a(x)
        return m.c(F.silu(m.b(x * x.float().square().mean(-1, keepdim=True).rsqrt())) * x)

    model, x = Net(forward, **{name: nn.Linear(64, 64) for name in "abc"}), torch.randn(64, 64)
    ampfx.transform(model, "O2", dtype=BF16, backend=backend)
    with torch.no_grad():
        without = model(x)
    assert torch.equal(model(x), without)


def test_the_dry_run_leaves_no_result_behind():
    def forward(m, x):
        h = m.a(x)
        h[:, :7].clone().sin_()
        return m.b(h.sin().cos()).sin()

    model, x = Net(forward, a=nn.Linear(8, 77), b=nn.Linear(77, 8)), torch.randn(123, 8)
    ampfx.transform(model, "O2", dtype=BF16, activation_memory=0.7)[0](x).sum().backward()
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (123, 7)]
