"""Whole scripts in apex's manner, and `ampfx run`."""

import copy
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from kit import error, grads
from torch import nn

import ampfx
from ampfx import amp, optimizers, parallel
from ampfx.cli._main import main

SCRIPTS = Path(__file__).parents[2] / "examples" / "apex"
modes = pytest.mark.parametrize(("level", "dtype"), [("O1", "bf16"), ("O2", "fp16")])


@pytest.fixture
def script(monkeypatch, capsys):
    """Runs one in this process, and gives its last line."""
    for name, module in {"apex": ampfx, "apex.optimizers": optimizers}.items():
        monkeypatch.setitem(sys.modules, name, module)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    return run


@modes
def test_the_classifier_learns_and_resumes_exactly(script, level, dtype, tmp_path):
    pytest.importorskip("sklearn")
    options = "classifier.py", "--opt-level", level, "--dtype", dtype, "--checkpoint"
    assert float(script(*options, tmp_path / "whole").split()[1]) > 0.9
    for epochs in (1, 3):
        script(*options, tmp_path / "parts", "--epochs", epochs)
    whole, parts = (torch.load(tmp_path / name) for name in ("whole", "parts"))
    torch.testing.assert_close(parts["model"], whole["model"], rtol=0, atol=0)
    assert parts["amp"] == whole["amp"]


@modes
def test_the_gan_finds_the_mean(script, level, dtype):
    mean = re.findall(r"-?[\d.]+", script("gan.py", "--opt-level", level, "--dtype", dtype))
    assert list(map(float, mean)) == pytest.approx([2, -1], abs=0.25)
    assert len(amp.state_dict()) == 3


def ran(*command, **options):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, command)], capture_output=True, text=True, check=False, **options
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_two_ranks_under_torchrun():
    torchrun = "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    code, output = ran(*torchrun, "-m", "ampfx", "run", SCRIPTS / "ranks.py", "--opt-level", "O2", "--dtype", "fp16")
    assert code == 0, output[-3000:]
    (loss, checksum), (_, other) = re.findall(r"loss ([\d.]+), checksum (\S+)", output)
    assert float(loss) < 1
    assert checksum == other
    assert "Gradient overflow." in output


def test_run_passes_on_arguments_and_the_exit_code_and_names_what_is_lacking(tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, apex, ampfx
from apex.amp._amp_state import _amp_state
from apex.parallel.distributed import DistributedDataParallel
assert apex.amp is ampfx.amp and _amp_state is ampfx.amp._amp_state and __name__ == "__main__"
from apex.normalization.fused_layer_norm import FusedLayerNorm
from apex.parallel.LARC import LARC
from apex.fp16_utils import *
from apex.multi_tensor_apply import multi_tensor_applier
import amp_C, importlib.util, pickle
assert pickle.loads(pickle.dumps(FusedLayerNorm(3))).eps == 1e-5 and to_python_float([2]) == 2
assert importlib.util.find_spec("apex.normalization") and hasattr(apex, "normalization")
assert importlib.util.find_spec("apex.contrib") is None and not hasattr(apex, "contrib")
for line in ("import apex.mlp", "from apex import RNN", "import apex.parallel.multiproc"):
    try:
        exec(line)
    except ModuleNotFoundError as error:
        print(error)
print(sys.argv[1:])
sys.exit(7)
""")
    code, output = ran("ampfx", "--local-rank=1", "run", "train.py", "--help", "a b", cwd=tmp_path)
    assert code == 7, output
    assert all(
        part in output
        for part in ("torch.nn.Linear", "torch.nn.LSTM", "torchrun", "['--help', 'a b', '--local-rank=1']")
    )
    assert main(["run", "none.py"]) == main(["run"]) == 2


def on_one_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv1d(3, 8, 1, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Conv1d(8, 1, 1))
    x = torch.randn(2, 4, 3, 5) + torch.tensor([0, 3]).view(2, 1, 1, 1)
    model = copy.deepcopy(plain)
    model, optimizer = amp.initialize(
        model, torch.optim.SGD(model.parameters(), 0.1), opt_level="O2", dtype="fp16", max_loss_scale=64
    )
    model = parallel.DistributedDataParallel(parallel.convert_syncbn_model(model), allreduce_always_fp32=True)
    with amp.scale_loss(model(x[rank]).square().mean(), optimizer) as scaled:
        scaled.backward()
    plain(x.flatten(0, 1)).square().mean().backward()
    assert error(grads(model), grads(plain)) < 0.005
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict(), rtol=0.005, atol=1e-4)

    before = copy.deepcopy(list(model.parameters()))
    for toggle in (
        model.disable_allreduce,
        model.enable_allreduce,
    ):  # One rank overflows in a batch that is not reduced.
        toggle()
        factor = float("inf") if rank == 1 and toggle == model.disable_allreduce else 1
        with amp.scale_loss(model(x[rank]).square().mean() * factor, optimizer) as scaled:
            scaled.backward()
    optimizer.step()
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 32
    os._exit(0)


def test_two_ranks_give_one_large_batchs_gradients_and_skip_together(tmp_path):
    context = torch.multiprocessing.spawn(on_one_rank, (tmp_path / "store",), 2, join=False)
    while not context.join(120):
        pass
    assert [process.exitcode for process in context.processes] == [0, 0]
