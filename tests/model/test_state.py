"""Checkpoints, copies and moves of a transformed model."""

import copy
import io
import itertools
import json
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from kit import (
    BF16,
    F16,
    F32,
    HALF_WEIGHTS,
    MODES,
    dtypes,
    every_storage,
    mixed,
    mlp,
    over,
    same_as_fp32,
    step,
    weights,
)
from torch import nn
from torch.nn.utils import prune

import ampfx
from ampfx.model._model_state import state_of

pytestmark = pytest.mark.each_device

FIXTURES = Path(__file__).parents[1] / "fixtures"
o2 = over(MODES[2:])
X = torch.linspace(-1, 1, 32).view(4, 8)


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    model[3].weight = model[0].weight
    return model


def trained(mode, make=torch.optim.AdamW, steps=2):
    model, scaler = mixed(tied(), mode, growth_interval=3)
    optimizer = make(model.parameters(), 1e-3)
    scaler.attach(optimizer)
    for _ in range(steps):
        step(model, scaler, optimizer, X)
    return model, scaler, optimizer


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def go_on(model, scaler, optimizer):
    torch.manual_seed(5)
    for _ in range(4):
        optimizer.zero_grad()
        for half in X.chunk(2):
            scaler.backward(model(half).square().mean())
        scaler.step(optimizer, max_grad_norm=0.5)
    return model.state_dict(), optimizer.state_dict()["state"], scaler.state_dict()


@every_storage
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("how", ["state_dict", "pickle", "deepcopy"])
def test_resuming_is_bit_exact(how, make, mode):
    run = trained(mode, make)
    if how == "state_dict":
        resumed = trained(mode, make, steps=0)
        for part, state in zip(
            resumed, through_a_file([part.state_dict() for part in run], weights_only=True), strict=True
        ):
            part.load_state_dict(state)
    else:
        resumed = through_a_file(run, weights_only=False) if how == "pickle" else copy.deepcopy(run)
    torch.testing.assert_close(go_on(*resumed), go_on(*run), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations([("O0", BF16), ("O1", F16), *MODES[2:], None], 2)), ids=str
)
def test_a_checkpoint_moves_between_levels_dtypes_and_the_plain_model(source, target):
    def make(mode):
        model = tied()
        model, scaler = (model, ampfx.Scaler(enabled=False)) if mode is None else mixed(model, mode, capture=False)
        optimizer = torch.optim.AdamW(model.parameters())
        scaler.attach(optimizer)
        return model, scaler, optimizer

    first, second = make(source), make(target)
    step(*first, X)
    for at in (0, 2):
        second[at].load_state_dict(through_a_file(first[at].state_dict()))
    for at in (0, 2):
        torch.testing.assert_close(
            *(run[at].state_dict().get("state", run[at].state_dict()) for run in (first, second)), rtol=0, atol=0
        )
    assert not step(*second, X).skipped


@o2
def test_the_state_dict_is_fp32_with_ties_kept(mode):
    model = trained(mode)[0]
    state = model.state_dict()
    assert state["0.weight"].dtype is F32
    assert state["0.weight"].data_ptr() == state["3.weight"].data_ptr()
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight
    assert torch.equal(nn.ModuleList([model]).state_dict()["0.0.weight"], state["0.weight"])


@o2
def test_partial_failed_and_assigning_loads(mode):
    model, other = trained(mode)[0], tied().state_dict()
    before = model.state_dict()
    model.load_state_dict({"0.bias": other["0.bias"]}, strict=False)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({"0.weight": torch.ones(2)}, strict=False)
    torch.testing.assert_close(model.state_dict(), {**before, "0.bias": other["0.bias"]}, rtol=0, atol=0)
    model.load_state_dict(copy.deepcopy(other), assign=True)
    torch.testing.assert_close(model.state_dict(), other, rtol=0, atol=0)


@o2
def test_a_model_built_on_the_meta_device_loads_exactly(mode, device):
    with torch.device("meta"):
        model = mlp()
    plain = mlp()
    mixed(model, mode)[0].to_empty(device=device).load_state_dict(plain.state_dict())
    assert torch.equal(weights(model), weights(plain))


@o2
@pytest.mark.parametrize("change", ["prune", "parametrize", "tie"])
def test_weights_that_are_moved_after_the_transform_train(mode, change, device):
    def run(prepare):
        model, scaler = prepare(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
        model(X)
        if change == "prune":
            prune.identity(model[0], "weight")
        elif change == "parametrize":
            nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
        else:
            model[2].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        step(model, scaler, optimizer, X)
        before = weights(model.to(device))
        step(model, scaler, optimizer, X)
        model.load_state_dict(model.state_dict())
        return [weights(model) - before]

    same_as_fp32(run, mode)


@over([MODES[3], HALF_WEIGHTS[0]])
@pytest.mark.parametrize("target", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_model_moves_with_its_gradients(mode, target):
    model, scaler = mixed(tied(), mode)
    step(model, scaler, torch.optim.AdamW(model.parameters()), X.to(model[0].weight.device))
    before = model.state_dict()
    state = model.to(target).state_dict()
    assert {(value.device.type, value.dtype) for value in state.values()} == {
        (target, value.dtype) for value in before.values()
    }
    if target != "meta":
        torch.testing.assert_close(model.cpu().state_dict(), before, rtol=0, atol=0)


@o2
def test_float_makes_half_weights_ordinary_ones(mode):
    model, scaler = mixed(mlp(), ("half", mode[1]), capture=False)
    step(model, scaler, torch.optim.AdamW(model.parameters()), X)
    assert not step(model.float(), scaler, torch.optim.RMSprop(model.parameters()), X).skipped
    assert {(param.dtype, param.grad.dtype) for param in model.parameters()} == {(F32, F32)}


@o2
def test_safetensors(mode, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    model, plain, other = trained(mode)[0], tied(), mixed(tied(), mode)[0]
    files.save_model(model, tmp_path / "model.safetensors")
    for target in (plain, other):
        files.load_model(target, tmp_path / "model.safetensors")
        assert torch.equal(weights(target), weights(model))


@o2
def test_save_pretrained_and_back(mode, tmp_path, device):
    hf = pytest.importorskip("transformers")
    if device == "cuda":  # transformers loads onto a default device only through it.
        pytest.importorskip("accelerate")
    config = hf.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, _ = mixed(hf.GPT2LMHeadModel(config), mode)
    model.save_pretrained(tmp_path)
    loaded = hf.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert torch.equal(weights(loaded).to(device), weights(model))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_resized_embeddings_keep_training():
    hf = pytest.importorskip("transformers")
    config = hf.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, scaler = mixed(hf.GPT2LMHeadModel(config), ("O2", BF16), capture=False)
    model.resize_token_embeddings(60)
    ids, before = torch.arange(50, 60)[None], weights(model.lm_head)
    scaler.backward(model(ids, labels=ids).loss)
    scaler.step(torch.optim.Adam(model.parameters(), 1e-6))
    assert (weights(model.lm_head) - before).abs().median().item() == pytest.approx(1e-6, rel=0.1)


def test_a_pickle_names_only_what_must_stay():
    file = io.BytesIO()
    torch.save(trained(("O2", F16)), file)
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    names = {
        argument for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL" and "ampfx" in argument
    }
    assert names == {
        "ampfx Scaler",
        *(f"ampfx._saved load_{part}" for part in ("model", "site", "entry", "override")),
    }


def test_the_scaler_state_of_format_1_loads():
    state, scaler = json.loads((FIXTURES / "scaler_v1.json").read_text()), ampfx.Scaler()
    scaler.load_state_dict(state)
    assert scaler.state_dict().items() >= {key: value for key, value in state.items() if key != "version"}.items()
    assert scaler.get_scale() == 12


@pytest.mark.filterwarnings("ignore:ampfx. fp8 has had no effect")
@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_pickled_model_of_each_format_loads_whole(dtype, version, device):
    saved = torch.load(FIXTURES / f"model_v{version}_{dtype}.pt", weights_only=False)
    model, scaler, optimizer = saved["run"]
    options = state_of(model).model.options
    newer = {1: (False, 1.0, None), 2: (True, 0.96, None), 3: (True, 0.96, "rowwise")}
    assert (options.lazy_logits, options.activation_memory, options.fp8) == newer[min(version, 3)]
    assert options.skip_padding == (version == 5)
    assert {param.dtype for param in model.parameters()} == {F32}
    for part, state in zip((model, optimizer), saved["states"], strict=True):
        torch.testing.assert_close(
            part.state_dict().get("state", part.state_dict()), state.get("state", state), rtol=0, atol=0
        )
    model.to(device)
    assert dtypes(model, X) == [("linear", dtype), ("batch_norm", dtype), ("tanh", "fp32"), ("linear", "fp32")]
    assert (model(X).dtype, scaler.get_scale()) == (F32, 12)
    assert not step(model, scaler, optimizer, X).skipped


@pytest.mark.parametrize(
    "name", ["O1 on a half base", "O2 on a half base", "O2 with constants", "O3", "O3 with masters"]
)
def test_each_kind_of_weight_in_a_pickle_of_version_3_loads_exactly(name, device):
    model, state = torch.load(FIXTURES / "storages_v3.pt", weights_only=False)[name]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_dtype=False)
    model.to(device)
    kinds = [param.dtype for param in (model[1].weight, model[2].weight)]
    assert kinds == [BF16 if "base" in name or name == "O3" else F32, BF16 if name == "O3" else F32]
    starts = dtypes(model, torch.arange(4))[0][1]
    assert starts == ("fp32" if name in ("O1 on a half base", "O2 with constants") else "bf16")
    optimizer = torch.optim.AdamW(model.parameters())
    assert not step(model, state_of(model).model.scaler, optimizer, torch.arange(4)).skipped
    assert ampfx.restore(through_a_file(model, weights_only=False))(torch.arange(4)).isfinite().all()
