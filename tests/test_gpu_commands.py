"""The two commands that measure CUDA, and what the CUDA lane does where it cannot run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from null_gpu import launch

ROOT = Path(__file__).parents[1]
# They start processes that want a device to themselves, and gpu.py runs this very lane.
on_the_null_gpu = pytest.mark.skipif(not launch.is_loaded(), reason="a rehearsal is for the null GPU")


def python(*arguments, without=(), **settings):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", *without))}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=kept | settings, capture_output=True, text=True, check=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, nothing has to be built")
def test_without_a_compiler_the_lane_skips_and_says_why_unless_it_is_required(tmp_path):
    lane = "-m", "pytest", "-p", "no:cacheprovider", "--device", "cuda", "tests/test_hardware.py"
    skipped, required = (python(*lane, *more, PATH=str(tmp_path)) for more in ([], ["--require-device"]))
    assert skipped.returncode == 0
    assert "1 skipped" in skipped.stdout
    assert required.returncode != 0
    for output in (skipped.stdout, required.stderr):
        assert "the null GPU cannot be built: it needs" in output


FACTORY = """
import torch
def build():
    x = torch.randn(8, 512)
    layers = torch.nn.Sequential(*[torch.nn.Linear(512, 512, bias=False) for _ in range(8)], torch.nn.ReLU())
    return layers, lambda model: model(x).sum()
def crashes():
    import os
    os.abort()
"""


@pytest.mark.cuda
@on_the_null_gpu
def test_counts_of_a_model_whose_bytes_are_known(tmp_path):
    (tmp_path / "own.py").write_text(FACTORY)
    name, variants = f"{tmp_path}/own.py:build", ["autocast", "O2", "O2-inductor"]
    arguments = name, "--variants", *variants, "--rounds", "1", "--json", tmp_path / "counts.json"
    run = python("benchmarks/speed.py", *arguments, without=["AMPFX_NULL_GPU", "LD_PRELOAD"])
    assert run.returncode == 0, run.stderr[-3000:]
    counts = json.loads((tmp_path / "counts.json").read_text())[name]
    weights = 8 * 512 * 512
    # For each weight, the three products move 6 bytes, less the first layer's input gradient. Then ampfx's cast moves
    # 6, an fp32 gradient 2 more, and its step 32. Autocast's two casts move 12, its clipping 12, and fused AdamW 28.
    for variant, step in zip(variants, (52, 40, 40), strict=True):
        assert counts[variant]["bytes"] / weights == pytest.approx(5.75 + step, abs=0.5)
        assert counts[variant]["waits"] == 0
        assert counts[variant]["flops"] == 23 * 2 * 8 * 512 * 512
        # No kernel is shorter than 2 microseconds, or faster than the memory.
        bounds = 2e-6 * counts[variant]["launches"], counts[variant]["bytes"] / 2.7e12
        assert max(bounds) < counts[variant]["device_seconds"] < sum(bounds)
    assert 23 < counts["O2"]["launches"] < counts["autocast"]["launches"] - 8
    assert counts["O2-inductor"]["peak_bytes"] / weights == pytest.approx(16, abs=0.5)


@pytest.mark.cuda
@on_the_null_gpu
def test_counts_include_the_layers_that_are_launched_from_recordings(tmp_path):
    norms = "*(layer for _ in range(12) for layer in (torch.nn.LayerNorm(512), torch.nn.Linear(512, 512)))"
    model = f"torch.nn.Sequential(torch.nn.Linear(512, 512), {norms})"
    (tmp_path / "own.py").write_text(f"import torch\ndef build(): return {model}, torch.randn(128, 512), torch.mean")
    arguments = f"{tmp_path}/own.py:build", "--variants", "O2", "--rounds", "1", "--json", tmp_path / "counts.json"
    run = python("benchmarks/speed.py", *arguments, without=["AMPFX_NULL_GPU", "LD_PRELOAD"])
    assert run.returncode == 0, run.stderr[-3000:]
    kernels = json.loads((tmp_path / "counts.json").read_text())[arguments[0]]["O2"]["kernels"]
    assert kernels["Triton: normalize"][1] == 12


@pytest.mark.cuda
@on_the_null_gpu
def test_a_rehearsal_of_the_command_for_a_gpu_in_which_one_crash_loses_nothing_else(tmp_path):
    (tmp_path / "own.py").write_text(FACTORY)
    crashes = f"{tmp_path}/own.py:crashes"
    run = python("tests/null_gpu", "benchmarks/gpu.py", crashes, "tiny", "--small", "--out", tmp_path)
    assert run.returncode == 1, run.stderr[-3000:]
    saved = json.loads((tmp_path / "gpu.json").read_text())
    assert saved["rehearsal"]
    assert saved["tests"] == {"shard 1 of 1": {"passed": 4, "skipped": 0, "failed": 0}}
    assert "ended with code -6" in saved["workloads"].pop(crashes)["error"]
    assert [row.get("error") for row in saved["kernels"].values()] == [None] * 17
    assert [row.get("error") for row in saved["workloads"].values()] == [None] * 3
    assert saved["workloads"]["tiny, autocast-tuned"]["clock_speedup"] == 1
    assert "No time here is a GPU's" in (tmp_path / "gpu.md").read_text()
