"""The default dtype and what is native, on each kind of device."""

import array
import subprocess
import sys
import types

import pytest
import torch
from kit import BF16, F16, F32
from null_gpu import launch

from ampfx import _hardware
from ampfx.kernels.step._table import upload


@pytest.mark.parametrize(("capability", "want"), [((7, 0), F16), ((8, 0), BF16), (None, BF16)])
def test_a_cpu_models_default_dtype_follows_the_gpu(capability, want, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(_hardware, "_capability_from_outside", lambda: capability)
    assert _hardware.default_dtype(torch.device("cpu")) is want


@pytest.mark.cuda
def test_choosing_it_leaves_cuda_usable_in_a_forked_process(monkeypatch):
    monkeypatch.setenv("NULL_GPU_CAPABILITY", "70" if launch.is_loaded() else "")
    want = BF16 if not launch.is_loaded() and torch.cuda.get_device_capability() >= (8, 0) else F16
    code = f"""if True:
        import os, ampfx, torch
        model, _ = ampfx.transform(torch.nn.Linear(2, 2), "O3")
        assert model.weight.dtype is {want} and not torch.cuda.is_initialized()
        if not os.fork():
            torch.empty(1, device="cuda")
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-2000:]


@pytest.mark.parametrize(
    ("name", "want"),
    [("gfx906:sramecc+:xnack-", F16), ("gfx1030", F16), ("gfx908", BF16), ("gfx90a:xnack-", BF16), ("gfx1100", BF16)],
)
def test_amd(name, want, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(gcnArchName=name))
    assert _hardware.default_dtype(torch.device("cuda")) is want


@pytest.mark.parametrize(
    ("chip", "is_recent", "want"), [("Apple M1 Max", True, F16), ("Apple M3", False, F16), ("Apple M3", True, BF16)]
)
def test_apple(chip, is_recent, want, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: chip)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: is_recent)
    assert _hardware.default_dtype(torch.device("mps")) is want
    assert _hardware.widest_dtype(torch.device("mps")) is F32


@pytest.mark.parametrize("has_both", [True, False])
def test_intel(has_both, monkeypatch):
    monkeypatch.setattr(torch.xpu, "is_bf16_supported", lambda including_emulation: has_both or including_emulation)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: types.SimpleNamespace(has_fp64=has_both))
    device = torch.device("xpu")
    found = _hardware.default_dtype(device), _hardware.widest_dtype.__wrapped__(device)
    assert found == ((BF16, torch.float64) if has_both else (F16, F32))


def test_a_table_for_a_device_that_cannot_pin_memory_is_not_pinned(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pytest.fail("MPS refuses this"))
    assert upload(array.array("f", [1, 2]), torch.device("meta")).shape == (2,)


def test_torchs_older_switches_can_be_read_while_tf32_is_off(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    backends = torch.backends
    with backends.cudnn.flags(enabled=True, allow_tf32=True):
        with _hardware.without_tf32():
            with backends.cudnn.flags(enabled=False):  # As transformers' models for CTC do around their loss.
                pass
            assert not backends.cudnn.allow_tf32
            assert not backends.cuda.matmul.allow_tf32
            assert "tf32" not in (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision)
        assert backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == "high"
