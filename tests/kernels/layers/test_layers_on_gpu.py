"""Layers whose CUDA kernels have faults or needs that the CPU's do not."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, falls_back
from null_gpu import launch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from watching import assert_matches, levels, on_gpu, waits_in

import ampfx
from ampfx.kernels.layers import _rnn_weights

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("padding", "is_channels_last"), [(0, True), (1, False), ((0, 1), False)])
def test_a_padded_average_pool_is_kept_from_its_channels_last_backward(padding, is_channels_last):
    convolutions = [nn.Conv2d(inputs, 16, 3, padding=1) for inputs in (3, 16, 16, 16)]
    plain, x = (
        nn.Sequential(*convolutions[:2], nn.AvgPool2d(3, 1, padding), *convolutions[2:]),
        torch.randn(4, 3, 32, 32),
    )
    model = on_gpu(plain, "O2")
    assert_matches(model, plain, x)
    assert ampfx.explain(model, x.cuda()).rewrites == {"channels_last": 4}

    class Layouts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.avg_pool2d_backward.default:
                seen.append(args[1].stride(1) == 1)
            return op(*args, **kwargs or {})

    loss, seen = model(x.cuda()).sum(), []
    with Layouts():
        loss.backward()
    assert seen == [is_channels_last]


@pytest.mark.parametrize("capture", [True, False], ids=["graph", "scope"])
@pytest.mark.parametrize("rows", [4, 9000])
def test_an_embeddings_gradient_is_summed_in_fp32_without_a_wait(rows, capture):
    plain, ids = nn.Embedding(rows, 4, padding_idx=2), torch.arange(3000) % 3
    model, on_device = on_gpu(plain, "O2", capture=capture), ids.cuda()
    model(on_device).sum().backward()
    assert model.weight.grad[:4, 0].tolist() == [1000, 1000, 0, 0]
    assert waits_in(lambda: model(on_device).sum().backward()) == 0


@pytest.fixture
def cudnn(monkeypatch):
    """On the null GPU, a stand-in for the one call of cuDNN's that ampfx makes. Its layout has gaps, as cuDNN's may."""

    def flatten(weights, for_each_layer, input_size, mode, hidden_size, projection_size, layers, first, both_ways):
        gates, directions = (1, 1, 4, 3)[mode], 1 + both_ways
        assert len(weights) == for_each_layer * layers * directions
        assert weights[0].shape == (gates * hidden_size, input_size)
        assert weights[1].shape[1] == (projection_size or hidden_size)
        ends = list(itertools.accumulate(weight.numel() + 3 for weight in weights))
        buffer = weights[0].new_zeros(ends[-1])
        for weight, end in zip(weights, ends, strict=True):
            weight.set_(buffer[end - weight.numel() : end].view_as(weight))
        return buffer

    if launch.is_loaded():
        monkeypatch.setattr(_rnn_weights, "cudnn_runs_rnns", lambda device: device.type == "cuda")
        monkeypatch.setattr(_rnn_weights, "cudnn_flatten_weights", flatten)
    yield
    _rnn_weights._ask_cudnn.cache_clear()


RNNS = {
    "rnn": lambda: nn.RNN(6, 8, bias=False),
    "lstm": lambda: nn.LSTM(6, 8, 2, bidirectional=True, proj_size=4),
}


@levels
@falls_back
@pytest.mark.usefixtures("cudnn")
@pytest.mark.filterwarnings("error:RNN module weights are not part")
@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("name", RNNS)
def test_an_rnn_gets_its_weights_in_one_buffer(name, is_packed, level):
    def forward(m, x):
        return m.rnn(nn.utils.rnn.pack_padded_sequence(x, [5, 3]))[0].data if is_packed else m.rnn(x)[0]

    class Weights(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.lstm, torch.rnn_tanh):
                seen.append({(each.dtype, each.untyped_storage().data_ptr()) for each in args[2 + is_packed]})
            return function(*args, **kwargs or {})

    plain, x, seen = Net(forward, rnn=RNNS[name]()), torch.randn(5, 2, 6), []
    model = ampfx.transform(copy.deepcopy(plain), level, capture=False)[0].cuda()
    assert_matches(model, plain, x)
    with Weights():
        model(x.cuda())
    ((only,),) = seen
    assert only[0] is BF16


@pytest.mark.usefixtures("cudnn")
@pytest.mark.filterwarnings("ignore:ampfx. (float64|no matmul)")
def test_a_float64_rnn_stays_float64():
    plain, x = RNNS["rnn"]().double(), torch.randn(5, 2, 6).double()
    torch.testing.assert_close(on_gpu(plain, capture=False)(x.cuda())[0].cpu(), plain(x)[0])


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_loss_kernel_takes_any_vocabulary_and_never_waits(dtype):
    for classes in (4099, 4608):
        plain = Net(lambda m, x, y: F.cross_entropy(m.head(x).float(), y), head=nn.Linear(8, classes))
        model, x, y = on_gpu(plain, dtype=dtype), torch.randn(8, 8).cuda(), torch.randint(classes, (8,)).cuda()
        assert_matches(model, plain, x, y)
        assert "fuse_cross_entropy" in ampfx.explain(model, (x, y)).rewrites
        assert waits_in(lambda model=model, x=x, y=y: model(x, y).backward()) == 0


def test_explain_says_when_fp32_means_tf32_and_diagnose_measures_against_true_fp32(request):
    def forward(m, x):
        settings.append(torch.backends.cudnn.conv.fp32_precision)
        return m.last(m.kept(x))

    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    settings, x = [], torch.randn(2, 3, 8, 8).cuda()
    plain = Net(forward, kept=nn.Conv2d(3, 4, 3), last=nn.Conv2d(4, 4, 3))
    model = on_gpu(plain, keep_fp32=["kept"], capture=False)
    assert ampfx.explain(model, x).notes == []
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", False))
    torch.backends.cudnn.allow_tf32 = True  # torch's default.
    (note,) = ampfx.explain(model, x).notes
    assert note.startswith("convolutions in fp32 round their factors to TF32")
    settings.clear()
    ampfx.diagnose(model, x)
    assert settings == ["ieee", "tf32"]
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@levels
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter.
def test_inductor_runs_the_rewritten_graph(level):
    plain = nn.Sequential(nn.Linear(8, 16), nn.Hardswish(), nn.Linear(16, 4))
    assert_matches(on_gpu(plain, level, dtype=F16, backend="inductor"), plain, torch.randn(4, 8), tolerance=0.01)
