"""The `ampfx` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ampfx.cli._main import main

MODELS = """
import dataclasses
import torch
from torch import nn

@dataclasses.dataclass
class Settings:
    width: "int" = 4

def sound():
    print("a line of the user's own")
    return nn.Sequential(nn.Linear(4, 4)), torch.ones(2, 4)

def wider():
    linear, gelu = torch.nn.Linear, torch.nn.GELU
    layers = torch.nn.Sequential(linear(32, 32), gelu(), linear(32, 32), gelu(), linear(32, 2))
    return layers, torch.randn(64, 32), lambda out: out.square().mean()

def overflows():
    return nn.Sequential(nn.Linear(4, 4)), {"input": torch.full((2, 4), 1e6)}, lambda out: out.mean()

def with_a_step():
    model, x = overflows()[:2]
    return model, lambda m: m(**x).mean()

def mismatched():
    return nn.Linear(4, 4), (torch.ones(3),), {}

def raises():
    raise KeyError("width")

def needs(width):
    pass

def only_a_model():
    return nn.Linear(4, 4)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_package").mkdir()
    for name in ("my models.py", "my_package/models.py"):
        (tmp_path / name).write_text(MODELS, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "broken.py").write_text("def sound(:\n")
    (tmp_path / "lacking.py").write_text("import no_such_library\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.mark.parametrize("name", ["my models.py:sound", "my_package.models:sound"])
def test_explain(name, capsys):
    assert main(["explain", name, "--level", "O2", "--html", "plan.html"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("ampfx plan: O2, bf16")
    assert "capturing" in err
    assert Path("plan.html").read_text(encoding="utf-8").startswith("<!doctype html>")
    assert main(["explain", name, "--keep-fp32", "0", "--json", "-"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["dtype"] == "fp32"


@pytest.mark.parametrize("factory", ["overflows", "with_a_step"])
def test_diagnose_exits_with_1_until_the_model_is_repaired(factory, capsys):
    command = ["diagnose", f"my models.py:{factory}", "--dtype", "fp16"]
    assert main([*command, "--json", "report.json"]) == 1
    assert "keep_fp32=['0']" in capsys.readouterr().out
    assert json.loads(Path("report.json").read_text())["losses"]["fp32"] is not None
    assert main([*command, "--keep-fp32", "0"]) == 0


def test_bench(capsys):
    assert main(["bench", "my models.py:sound", "--rounds", "2"]) == 0
    out, err = capsys.readouterr()
    assert all(f" {name} " in out for name in ("fp32", "autocast", "O1", "O2"))
    assert "starting O2" in err


@pytest.mark.filterwarnings("ignore:ampfx. (FP8 is emulated|this model is not compiled)")
def test_the_options_for_memory_and_fp8(capsys, monkeypatch):
    monkeypatch.setattr("ampfx.passes.linear._lower_to_fp8.NARROWEST", 16)
    assert main(["explain", "my models.py:wider", "--fp8", "--activation-memory", "0.5", "--lazy-logits"]) == 0
    assert "FP8: 2 layers" in capsys.readouterr().out
    assert main(["diagnose", "my models.py:wider", "--fp8", "rowwise", "--tolerance", "0.25"]) == 0
    assert "Each FP8 layer" in capsys.readouterr().out
    assert main(["bench", "my models.py:wider", "--variants", "O2", "--fp8", "--adamw-8bit", "--rounds", "2"]) == 0
    assert "starting O2 with AdamW8bit, fp8=tensorwise" in capsys.readouterr().err


def test_tune(capsys):
    assert main(["tune", "my models.py:sound", "--seconds", "5", "--dtype", "fp16"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("candidate")
    assert out.endswith("dtype='fp16')\n")
    assert "ampfx.tune: O2" in err


def test_env_as_a_module():
    run = subprocess.run([sys.executable, "-m", "ampfx", "env"], capture_output=True, text=True, check=True)
    assert all(part in run.stdout for part in (f"torch {torch.__version__}", "bf16: ", "kernels: "))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["explain", "my models.py"], 2, "file.py:factory"),
        (["explain", "none.py:sound"], 2, "does not exist"),
        (["explain", "no.such:sound"], 2, "cannot be imported"),
        (["diagnose", "my models.py:suond"], 2, "'sound'"),
        (["bench", "my models.py:needs"], 2, "takes no argument"),
        (["explain", "my models.py:only_a_model"], 2, "it returned (Linear)"),
        (["explain", "my models.py:sound", "--level", "O7"], 2, "O0, O1, O2, O3"),
        (["explain", "my models.py:sound", "--keep-fp32", "head"], 2, "matches none"),
        (["explain", "my models.py:sound", "--html", "none/plan.html"], 2, "folder that exists"),
        (["tune", "my models.py:sound", "--seconds", "0"], 2, "above 0"),
        (["bench", "my models.py:sound", "--rounds", "0"], 2, "at least 2"),
        (["bench", "my models.py:sound", "--dtype", "fp8"], 2, "dtype must be"),
        (["explain", "my models.py:sound", "--level", "O0", "--fp8"], 2, "needs a half level"),
        (["bench", "my models.py:sound", "--activation-memory", "2"], 2, "from 0 to 1"),
        (["explain", "my models.py:raises"], 3, 'raise KeyError("width")'),
        (["diagnose", "my models.py:mismatched"], 3, "RuntimeError"),
        (["explain", "broken.py:sound"], 3, "broken.py:1"),
        (["explain", "lacking:sound"], 3, "no_such_library"),
    ],
)
def test_a_slip_gets_one_line_and_no_traceback(arguments, code, message, capsys):
    assert main(arguments) == code
    out, err = capsys.readouterr()
    assert message in err.splitlines()[-1]
    assert "Traceback" not in out + err


@pytest.mark.parametrize("command", [[], ["explain"], ["diagnose"], ["bench"], ["tune"]])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert "Exit codes" in capsys.readouterr().out
