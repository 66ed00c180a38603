"""Compiles what the real launch code asks for, for GPUs that need not be present, and reads the machine code."""

import importlib
import math
import re
import subprocess

import pytest
import torch
from kit import BF16, F16, F32

from ampfx.kernels.layers.activation import ACTIVATION
from ampfx.kernels.layers.batch_norm import BATCH_NORM
from ampfx.kernels.layers.column_sums import COLUMN_SUMS
from ampfx.kernels.layers.cross_entropy import ROW_LOSSES
from ampfx.kernels.layers.dropout import DROPOUT
from ampfx.kernels.layers.norm import NORM, Form
from ampfx.kernels.layers.rotation import ROTATION
from ampfx.kernels.step import _samples
from ampfx.kernels.step._batches import Gradients, Mode, Rule, Settings, Weights

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from ampfx.kernels.layers.cross_entropy import _triton as cross_entropy  # noqa: E402
from ampfx.kernels.step import _triton  # noqa: E402

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CPU = torch.device("cpu")

# Each with the number of tensors that it reads and that it writes.
STREAMING = [
    ("unscale", (Mode.READ, BF16, BF16), 1, 0),
    ("unscale", (Mode.WRITE, F32, F32), 1, 1),
    ("unscale", (Mode.WRITE, F16, F32), 1, 1),
    ("unscale", (Mode.ADD, F16, F32), 2, 1),
    ("update", (Rule.ADAM, F32, F32), 4, 3),
    ("update", (Rule.ADAM, BF16, BF16), 4, 3),
    ("update", (Rule.ADAM, F16, F32), 4, 3),
    ("update", (Rule.MOMENTUM, BF16, F32), 3, 2),
    ("update", (Rule.SGD, F16, F16), 2, 1),
]


class StubDriver:
    def __init__(self, name):
        self.name = name

    def get_current_device(self):
        return self.name  # Triton keeps one cache of compiled kernels for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.name]


@pytest.fixture(params=TARGETS)
def compile_launches(request, monkeypatch):
    """Gives a function that runs an operation's launch code and returns the compiled kernels, by name."""
    monkeypatch.setattr(triton.runtime.driver, "_active", StubDriver(request.param))
    monkeypatch.setattr("ampfx.kernels.runtime._triton.warp_size", lambda device: TARGETS[request.param].warp_size)

    def run(operation, variant):
        kernels = {}

        def compile_only(program, grid):
            def warm_up(*args, **options):
                kernels[program.__name__] = program.warmup(*args, grid=grid, **options)

            return warm_up

        monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
        if callable(operation):
            operation()
        else:
            getattr(_triton, operation)(*_samples._inputs(operation, variant, CPU, 0.0))
        return kernels

    return run


def usage_of(kernel, tmp_path):
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled_bytes(kernel, tmp_path):
    if "amdgcn" in kernel.asm:
        counts = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size):\s*(\d+)", kernel.asm["amdgcn"])
    else:
        counts = re.findall(r"(?:STACK|LOCAL):(\d+)", usage_of(kernel, tmp_path))
    assert counts
    return sum(map(int, counts))


def unmasked_widths(kernel, kind):
    """The width in bits of each vector load or store. The masked tail and the table use scalar ones."""
    if "amdgcn" in kernel.asm:
        return [
            32 * int(words)
            for words in re.findall(rf"(?:global|buffer|flat)_{kind}_dwordx([34])", kernel.asm["amdgcn"])
        ]
    found = re.findall(rf"\b{'ld' if kind == 'load' else 'st'}\.global[.\w:]*\.v(\d)\.[bfu](\d+)", kernel.asm["ptx"])
    return [int(lanes) * int(bits) for lanes, bits in found]


@pytest.mark.parametrize(("operation", "variant", "reads", "writes"), STREAMING, ids=str)
def test_streaming_kernels_use_128_bit_accesses_and_do_not_spill(
    compile_launches, operation, variant, reads, writes, tmp_path
):
    kernels = compile_launches(operation, variant)
    assert len(kernels) == 2
    loads, stores = unmasked_widths(kernels[operation], "load"), unmasked_widths(kernels[operation], "store")
    assert len(loads) >= reads
    assert len(stores) >= writes
    assert min(loads + stores) >= 128
    assert [spilled_bytes(kernel, tmp_path) for kernel in kernels.values()] == [0, 0]


@pytest.mark.parametrize("storage", [(F32, F32), (BF16, BF16)], ids=str)
def test_the_8_bit_update_uses_128_bit_accesses_and_does_not_spill(compile_launches, storage, tmp_path):
    kernel = compile_launches("update", (Rule.ADAM_8BIT, *storage))["update"]
    assert sum(width >= 128 for width in unmasked_widths(kernel, "load")) >= 2
    assert max(unmasked_widths(kernel, "store")) >= 128
    assert spilled_bytes(kernel, tmp_path) == 0


def test_the_8_bit_update_fits_seven_programs_on_a_multiprocessor(compile_launches, tmp_path):
    kernels = [compile_launches("update", (rule, F32, F32))["update"] for rule in (Rule.ADAM_8BIT, Rule.ADAM)]
    if "cubin" not in kernels[0].asm:
        pytest.skip("it was tuned for NVIDIA's registers")
    assert int(re.search(r"REG:(\d+)", usage_of(kernels[0], tmp_path))[1]) * 128 * 7 <= 65536
    assert kernels[0].metadata.shared <= kernels[1].metadata.shared


def half(*shape):
    return torch.zeros(shape, dtype=BF16)


def norm_call(width, centre):
    row, form = torch.zeros(width), Form((width,), 1e-5, centre, BF16, BF16, BF16, 0.1 * centre)
    return (
        half(64, width),
        *([row, half(64, width), row, row, torch.tensor(1)] if centre else [None, half(64, width), row, None, None]),
        form,
    )


IMAGE, HEADS = half(2, 4, 4, 64).permute(0, 3, 1, 2), half(2, 16, 4, 128).transpose(1, 2)
LAYERS = {
    "layer norm": (NORM, norm_call(768, True)),
    "wide RMS norm": (NORM, norm_call(4096, False)),
    "activation": (ACTIVATION, (half(64, 3072), torch.zeros(3072), half(64, 3072), "gelu")),
    "rotation": (ROTATION, (HEADS, torch.zeros(16, 128), torch.zeros(16, 128), BF16)),
    "batchnorm": (BATCH_NORM, (IMAGE, torch.zeros(64), torch.zeros(64), IMAGE, 1e-5, math.inf)),
    "dropout": (DROPOUT, (half(64, 768), 0.1, torch.tensor(1))),
    "column sums": (COLUMN_SUMS, (half(64, 768),)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_kernels_use_128_bit_accesses_and_do_not_spill(compile_launches, name, tmp_path):
    op, args = LAYERS[name]
    module = importlib.import_module(f"ampfx.kernels.layers.{op.name}._triton")
    outputs, needs = op.outputs(*args), [torch.is_tensor(each) for each in args]
    kernels = [*compile_launches(lambda: module.forward(*outputs, *args), ()).values()]
    if op is not COLUMN_SUMS:
        backward = *outputs[:-1], (outputs[-1], outputs[0]), needs, *op.keeps(outputs, *args)
        kernels += compile_launches(lambda: module.backward(*backward), ()).values()
    assert kernels
    for kernel in kernels:
        assert max(unmasked_widths(kernel, "load")) == 128
        assert spilled_bytes(kernel, tmp_path) == 0


@pytest.mark.parametrize("operation", ["seed", "update_scale"])
def test_scalar_kernels_compile_and_do_not_spill(compile_launches, operation, tmp_path):
    assert spilled_bytes(compile_launches(operation, ())[operation], tmp_path) == 0


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_cross_entropy_is_one_kernel_with_128_bit_accesses_for_any_vocabulary(compile_launches, dtype, tmp_path):
    def compiled(classes, offset):
        logits = torch.zeros(2 * classes + offset, dtype=dtype)[offset:].view(2, classes)
        args = logits, torch.zeros(2 + offset, dtype=torch.int64)[offset:], -100, 0.0

        def both_ways():
            losses, *kept = ROW_LOSSES.run_forward(cross_entropy, args)
            cross_entropy.backward(losses, kept, (True,), *args)

        return dict(compile_launches(both_ways, ()))

    kernels = compiled(50257, 0)
    assert compiled(32000, 0) == compiled(1, 1) == kernels
    assert [spilled_bytes(kernel, tmp_path) for kernel in kernels.values()] == [0, 0]
    for name, kind in (("row_losses", "load"), ("row_gradients", "load"), ("row_gradients", "store")):
        assert set(unmasked_widths(kernels[name], kind)) == {128}


@pytest.mark.parametrize("count", [1, 500])
def test_launches_do_not_grow_with_tensors_or_groups(count, monkeypatch):
    launches = []
    monkeypatch.setattr(_triton, "launch", lambda program, *args, **options: launches.append(program.__name__))
    tensors = [torch.zeros(3) for _ in range(count)]
    _triton.unscale(Gradients(Mode.READ, tensors, tensors), torch.ones(()))
    batch = Weights(Rule.ADAM, tensors, tensors, tensors, tensors, tensors, list(range(count)))
    _triton.update(batch, [Settings(lr=0.1)] * count, torch.zeros((), dtype=torch.float64))
    assert launches == ["unscale", "sum_blocks", "advance", "update"]
